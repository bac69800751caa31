"""Trains each step of a model on the probabilities that another model gives."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from datasets import Dataset
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import PreTrainedModel

from ..inference.batches import without_gross_padding
from ..inference.heads import Head, Tagger
from ..inference.heads.labels import inside_of, names_of, outside_of
from ..model.modules import Dropout
from ..model.packing import Tokens
from ..model.parts.halting import step_shares
from ..model.validation import IGNORED
from .settings import Arguments
from .trainer import CheckedTrainer

# In the place of a label: where its target comes from. A source has seldom been trained on the last two kinds of token.
# Its answers there are noise, of which no step would ever be sure.
_OWN, _LATER_PIECE, _SPECIAL = range(3)
_DRIFT_WEIGHT = 2
_HEAD_ROWS, _HEAD_EXAMPLES, _HEAD_UPDATES, _HEAD_BATCH = 2048, 8192, 400, 256  # for `fit_head`


def encode_texts(head: Head, rows: Dataset) -> Dataset:
    """The token ids of the texts. Their `labels` hold no answers, as the teacher gives those batch by batch."""
    column = "pair" if "pair" in rows.column_names else head.columns[0]

    def encode(texts: list[Any]) -> dict[str, Any]:
        if isinstance(head, Tagger):
            read: list[Any] = [_pieces(head.tokenizer, " ".join(words)) for words in texts]
            head.notes["cut"] += sum(len(row["labels"]) == head.tokenizer.model_max_length for row in read)
        else:
            read = [row | {"labels": _OWN} for row in head.read(texts) if row]
        return {name: [row[name] for row in read] for name in read[0]}

    # With a name for the result, or the head would be hashed with its model.
    names = {"input_columns": column, "remove_columns": rows.column_names, "load_from_cache_file": False}
    return rows.map(encode, batched=True, new_fingerprint=f"{rows._fingerprint}-ids", desc="Tokenizing", **names)


def _pieces(tokenizer: Any, text: str) -> dict[str, list[int]]:
    """Only digits and letters that have a case go on with a word: other scripts may put no space between words."""
    tokens = tokenizer(text, truncation=True, return_offsets_mapping=True)
    kinds, words = [], tokens.word_ids()
    for at, (word, (start, _)) in enumerate(zip(words, tokens.offset_mapping, strict=True)):
        joint = text[start - 1 : start + 1] if at and start and word == words[at - 1] else " "
        goes_on = all(sign.isdigit() or sign.lower() != sign.upper() for sign in joint)
        kinds.append(_SPECIAL if word is None else _LATER_PIECE if goes_on else _OWN)
    return {"input_ids": tokens.input_ids, "labels": kinds}


def targets(probabilities: Tensor, kinds: Tensor, names: list[str]) -> Tensor:
    """A word's later pieces are inside what its first begins, and special tokens are outside. Padding gets zeros."""
    if kinds.dim() == 1:
        return probabilities
    one_hot, later = torch.eye(len(names)).to(probabilities), kinds == _LATER_PIECE
    first = (torch.arange(kinds.shape[1], device=kinds.device) * ~later).cummax(1).values
    inside = probabilities.take_along_dim(first[..., None], 1) @ one_hot[inside_of(names)]
    wanted = torch.where(later[..., None], inside, probabilities)
    return (
        torch.where((kinds == _SPECIAL)[..., None], one_hot[outside_of(names)], wanted) * (kinds != IGNORED)[..., None]
    )


def _loss(config: Any, outputs: Any, taught: tuple[Tensor, Any], num_items_in_batch: Any = None) -> Tensor:
    """A token that has halted keeps its logits at the later steps, and so answers for those too."""
    wanted, states = taught
    logits = torch.stack(outputs["step_logits"] if config.learns_to_halt else [outputs["logits"]])
    losses = -(F.log_softmax(logits.float(), -1) * wanted).flatten(1).sum(1)
    loss = (losses * step_shares(len(losses), getattr(config, "step_loss_exponent", 0), losses)).sum()
    if states:
        loss = loss + _DRIFT_WEIGHT * _drift(config, outputs, states) * wanted.sum()
    return loss / (wanted.sum() if num_items_in_batch is None else num_items_in_batch)


def _drift(config: Any, outputs: Any, states: tuple[Tensor, ...]) -> Tensor:
    """How far running tokens are from the teacher's states. Unchecked, the late steps forget what the texts lack."""
    cap, size, steps = config.num_encoder_steps, config.layers_per_step, outputs["ponder_steps"]
    own, wanted = (
        torch.stack(x[config.num_prelude_layers + size :: size][:cap]) for x in (outputs["hidden_states"], states)
    )
    if config.norm_position != "post":  # Nothing else bounds these states.
        own, wanted = (F.layer_norm(x, x.shape[-1:]) for x in (own, wanted))
    errors = (own - wanted).square().mean(-1)
    runs = steps > torch.arange(cap, device=steps.device)[:, None, None]
    return ((errors * runs).sum((1, 2)) * step_shares(cap, 2, errors)).sum() / runs[0].sum()


@torch.no_grad()
def interpolate(model: PreTrainedModel, teacher: PreTrainedModel, share: float) -> PreTrainedModel:
    """Moves all but the head back toward the teacher, which restores its answers to texts that training lacked."""
    for name, weight in model.model.named_parameters():
        weight.lerp_(teacher.model.get_parameter(name).to(weight), share)
    return model


class DistillationTrainer(CheckedTrainer):
    def __init__(
        self, model: PreTrainedModel, args: Arguments, teacher: PreTrainedModel, temperature: float, **data: Any
    ) -> None:
        self.teacher, self.temperature, self.halts = teacher, temperature, model.config.learns_to_halt
        # A block that serves several steps cannot both answer early and keep to the teacher's late states.
        self.holds_states = self.halts and model.config.num_blocks == model.config.num_encoder_steps
        model.get_input_embeddings().requires_grad_(False)  # The texts hold few of the words.
        for module in model.modules():
            if isinstance(module, Dropout):  # It would blur when a token is sure. The config keeps its rates.
                module.p = 0.0
        passes = without_gross_padding if args.world_size == 1 else lambda batch: [batch]
        super().__init__(model, args, [], passes, dict, compute_loss_func=partial(_loss, model.config), **data)

    def fit_head(self) -> None:
        """The head has read only the last step. Fitted to all first, it spares the layers from bending to suit it."""
        model = self.model.to(self.args.device)
        states, wanted = self._examples()
        states = states[: model.config.num_encoder_steps][0 if self.halts else -1 :]
        optimizer = torch.optim.Adam([x for name, x in model.named_parameters() if not name.startswith("model.")], 1e-3)
        for chosen in torch.randint(len(wanted), (_HEAD_UPDATES, _HEAD_BATCH)):
            rows = states[:, chosen].flatten(0, 1)
            logits = model.logits_of(rows, Tokens(len(rows), 1))  # each as a row of one token
            F.cross_entropy(logits, wanted[chosen].repeat(len(states), 1)).backward()
            optimizer.step()
            optimizer.zero_grad()

    @torch.no_grad()
    def _examples(self) -> tuple[Tensor, Tensor]:
        """What the head would read at each step, (steps, examples, width), and the answers."""
        teacher, states, answers = self.teacher, [], []
        rows = self.train_dataset.shuffle(self.args.seed).select(range(min(_HEAD_ROWS, len(self.train_dataset))))
        for batch in DataLoader(rows, self.args.per_device_train_batch_size, collate_fn=self.data_collator):
            inputs = self._prepare_inputs(batch)
            kinds, is_token = inputs.pop("labels"), inputs["attention_mask"] == 1
            read = torch.stack(teacher.model(**inputs, head=teacher.logits_of, output_steps=True).step_states)
            if kinds.dim() == 1:
                first = teacher.config.pooling == "first"
                read = read[:, :, :1] if first else read.sum(2, keepdim=True) / is_token.sum(1)[:, None, None]
                kinds, is_token = kinds[:, None], is_token[:, :1]
            logits = teacher.logits_of(read[-1].flatten(0, 1), Tokens(kinds.numel(), 1)).view(*kinds.shape, -1)
            states.append(read[:, is_token])
            answers.append(self._targets(logits, kinds)[is_token])
            if sum(map(len, answers)) >= _HEAD_EXAMPLES:
                break
        return torch.cat(states, 1), torch.cat(answers)

    def _targets(self, logits: Tensor, kinds: Tensor) -> Tensor:
        return targets((logits / self.temperature).softmax(-1), kinds, names_of(self.teacher.config))

    def one_pass(self, model: Any, inputs: dict[str, Any], **kwargs: Any) -> tuple[Tensor, Any]:
        kinds, inputs["output_hidden_states"] = inputs.pop("labels"), self.holds_states
        with torch.no_grad():
            taught = self.teacher(**inputs)
        wanted = self._targets(taught.logits, kinds)
        inputs |= {"labels": (wanted, taught.hidden_states), "output_steps": self.halts}
        return super().one_pass(model, inputs, **kwargs)
