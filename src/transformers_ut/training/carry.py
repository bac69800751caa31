"""Training with a carried state: a row goes on from its last state, detached, until it is solved or has had its turns.

So a loop learns to think for many steps, while an update pays for only a few.
"""

import logging
from dataclasses import dataclass, fields
from itertools import islice
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..configuration_universal_transformer import check_count
from ..data.symbols import empty_cells, symbol_ids
from ..errors import UsageError, listed
from ..inference.heads import Head, Symbols
from ..inference.heads.labels import names_of
from ..inference.heads.symbols import PERMUTED, renamed
from ..inference.settings import convert
from ..model.losses import cross_entropy
from ..model.parts.injection import side_by_side
from ..model.validation import IGNORED
from .trainer import CheckedTrainer

_REVEAL, _SPOIL = 1.0, 0.05
_SPOILT_TURNS, _SPOILT_WEIGHT = 6, 0.2
# A model that carries only its answer cannot take back a cell that it has ruled out. So it must do that only when sure.
_CHANGE_WEIGHT_OF_ANSWERS = 20.0
# A row is solved once each right label is this likely. If it left as soon as the best guesses were right, the model
# would never learn to hold a solution, or to be sure of one and halt.
_SURE = 0.95

Row = dict[str, Any]  # its `input_ids`, `labels` and `initial_state`, without padding, and the `turns` that it has had

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    """The settings of `train` that belong to a model of symbols."""

    steps_per_update: int = 4
    carry_updates: int = 12  # the most turns of a row
    carry_pool: int = 512  # how many rows wait between turns, so that an update has other rows than the last
    reveal: float | None = None  # the largest share of a row's empty cells that is given away
    spoil: float | None = None  # the share of rows that get a wrong clue, and so have no solution to be sure of
    change_weight: float | None = None  # in the loss, of a cell that the solution changes
    permute_symbols: bool = False

    def __post_init__(self) -> None:
        check_count("steps_per_update", self.steps_per_update)
        check_count("carry_updates", self.carry_updates)
        if type(self.carry_pool) is not int or self.carry_pool < 0:
            raise UsageError(f"`carry_pool` must be an integer of at least 0, got {self.carry_pool!r}.")
        if not 0 <= (self.reveal or 0) <= 1:
            raise UsageError(f"`reveal` must be a number from 0 to 1, got {self.reveal}.")
        if not 0 <= (self.spoil or 0) <= 0.5:
            raise UsageError(f"`spoil` must be a number from 0 to 0.5, got {self.spoil}.")
        if self.change_weight is not None and self.change_weight <= 0:
            raise UsageError(f"`change_weight` must be a number above 0, got {self.change_weight}.")

    def steps(self, config: Any) -> int:
        return min(self.steps_per_update, config.num_encoder_steps)

    def turns(self, config: Any) -> int:
        """A row never gets further than the cap."""
        return min(self.carry_updates, config.num_encoder_steps // self.steps(config))

    def check_model(self, config: Any) -> None:
        if config.part("halting").sets_depth:
            raise UsageError(f"A model of symbols needs one cap for all rows, unlike `halting` {config.halting!r}.")
        if self.turns(config) > 1 and self.steps(config) % config.num_blocks:
            raise UsageError(f"`steps_per_update` must be a multiple of `num_blocks`, which is {config.num_blocks}.")
        starts_blank = config.state_init != "input" or config.part("input_injection").adds_inputs
        if self.steps(config) < config.num_encoder_steps and not starts_blank:
            raise UsageError(
                "To go on from a carried state, a model needs `input_injection` true or a `state_init` of zeros. "
                "To do without one, give `steps_per_update` and `num_encoder_steps` one value."
            )


def take_recipe(head: type[Head], settings: dict[str, Any], untied: bool) -> tuple[Recipe | None, dict[str, Any]]:
    """The head's recipe, if it has one, and those of its values that were taken out of `settings`."""
    kinds = {field.name: field.type for field in fields(Recipe) if field.name in settings}
    own = {name: convert(name, settings.pop(name), kind) for name, kind in kinds.items()}
    if own and head is not Symbols:
        raise UsageError(f"`{min(own)}` applies only if `head` is {Symbols.name!r}.")
    if untied and (looped := own.keys() & {"steps_per_update", "carry_updates", "carry_pool"}):
        raise UsageError(f"`{min(looped)}` does not apply to `untied` layers, which run once.")
    return Recipe(**own) if head is Symbols else None, own


class CarryingTrainer(CheckedTrainer):
    """Unsolved rows queue for the first places of a later update. The loader's rows for those are passed over."""

    def __init__(self, *args: Any, recipe: Recipe, rows: Dataset, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        recipe.check_model(self.model.config)
        if empty := sorted(empty_cells(rows)):
            reveals = " Training gives some away, and puts a wrong clue into a few rows. `reveal` 0 turns both off."
            logger.info(f"Empty cells are {listed(empty)}.{reveals * (recipe.reveal != 0)}")
        elif recipe.reveal or recipe.spoil:
            name = "reveal" if recipe.reveal else "spoil"
            raise UsageError(f"`{name}` needs rows whose solutions fill in the empty cells and keep the others.")
        self.reveal = _REVEAL if recipe.reveal is None else recipe.reveal
        self.spoil = _SPOIL * (self.reveal > 0) if recipe.spoil is None else recipe.spoil
        self.carries_answer = self.model.config.input_injection == "answer"
        self.change_weight = recipe.change_weight or (_CHANGE_WEIGHT_OF_ANSWERS if self.carries_answer else 1)
        self.recipe = recipe
        vars(self.model.config).pop("task_specific_params", None)
        if recipe.permute_symbols:
            self.model.config.task_specific_params = PERMUTED
        self.tokens, self.empty = (  # the token of each label, and those of an empty cell
            torch.tensor([ids[0] for ids in symbol_ids(self.processing_class, symbols)] if symbols else [])
            for symbols in (names_of(self.model.config), empty)
        )
        self.steps, self.turns = recipe.steps(self.model.config), recipe.turns(self.model.config)
        self.carried: list[Row] = []
        self.width = self._first_state(1).shape[1]

    def _first_state(self, count: int) -> Tensor:
        """With the injection's memory, if it has one."""
        injection = self.model.model.encoder.recurrence.injection
        state = injection.start(torch.zeros(count, self.model.config.hidden_size, device=self.model.device))
        return side_by_side(*injection.resume(state)) if injection.remembers else state

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> tuple[list[Any], Any]:
        batches = list(islice(epoch_iterator, num_batches))
        loaded = [row for batch in batches for row in _rows(batch)]
        due = min(max(len(self.carried) - self.recipe.carry_pool, 0), len(loaded))
        rows, self.carried = self.carried[:due], self.carried[due:]
        # A generator of its own, since a resumed run gets its random state back only after this call.
        random = np.random.default_rng([self.args.seed, self.args.process_index, self.state.global_step])
        places = iter(rows + [self._start(row, random) for row in loaded[len(rows) :]])
        mixed = [self._batch(list(islice(places, len(batch["labels"])))) for batch in batches]
        return super().get_batch_samples(iter(mixed), num_batches, device)

    def _start(self, row: Row, random: np.random.Generator) -> Row:
        ids, labels = row["input_ids"].cpu(), row["labels"].cpu()
        empty, symbols = torch.isin(ids, self.empty), len(self.tokens)
        spoilt = random.random() < self.spoil and empty.any() and symbols > 1
        # To a power, so that most rows stay nearly as hard as they are. But a wrong clue hides best on a full board.
        share = self.reveal * random.random() ** (1 if spoilt else 4)
        ids = torch.where(empty & torch.from_numpy(random.random(len(ids)) < share), self.tokens[labels], ids)
        if spoilt:
            cell = random.choice(empty.nonzero()[:, 0])
            ids[cell] = self.tokens[(labels[cell] + random.integers(1, symbols)) % symbols]
        if self.recipe.permute_symbols:
            order = torch.from_numpy(random.permutation(symbols))
            ids, labels = renamed(ids, self.tokens, order, self.model.config.vocab_size), order[labels]
        labels = torch.full_like(labels, IGNORED) if spoilt else labels
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels, "turns": 0}

    def _batch(self, rows: list[Row]) -> dict[str, Tensor]:
        def padded(name: str, value: int) -> Tensor:
            return pad_sequence([row[name].to(self.args.device) for row in rows], True, value)

        batch = {"input_ids": padded("input_ids", self.model.config.pad_token_id), "labels": padded("labels", IGNORED)}
        batch |= {"attention_mask": padded("attention_mask", 0), "turns": torch.tensor([row["turns"] for row in rows])}
        if self.turns > 1:
            rows = [{"initial_state": torch.zeros(len(row["labels"]), self.width)} | row for row in rows]
            batch["initial_state"] = padded("initial_state", 0)
        return batch

    def one_pass(self, model: Any, inputs: dict[str, Any], **kwargs: Any) -> tuple[Tensor, Any]:
        """The validation loss too is that of one turn, since a loss at each of hundreds of steps would take minutes."""
        turns = inputs.pop("turns", None)
        if carries := "initial_state" in inputs:
            state = inputs["initial_state"]
            first = self._first_state(state.shape[:2].numel()).to(state).view_as(state)
            inputs["initial_state"] = torch.where(turns[:, None, None] > 0, state, first)
            inputs["initial_step"] = turns.to(state.device) * self.steps
        options = {"num_encoder_steps": self.steps, "output_final_state": carries, "output_steps": turns is not None}
        loss, output = super().one_pass(model, inputs | options, **kwargs)
        spoilt = inputs["labels"][:, 0] == IGNORED
        if turns is not None:
            rows_of_update = self.args.per_device_train_batch_size * self.args.gradient_accumulation_steps
            loss = loss.sum() + self._further_loss(inputs, output, spoilt) / rows_of_update
        if carries:
            is_open = torch.where(spoilt, turns + 1 < _SPOILT_TURNS, self._can_learn_more(inputs, output.logits))
            goes_on = (is_open & (turns + 1 < self.turns)).tolist()
            rows = _rows(inputs | {"initial_state": output.final_state.detach().float()})
            self.carried += [
                row | {"turns": turn + 1} for row, turn, on in zip(rows, turns.tolist(), goes_on, strict=True) if on
            ]
        return loss, output

    def _can_learn_more(self, inputs: dict[str, Any], logits: Tensor) -> Tensor:
        ids, is_cell, labels = inputs["input_ids"], inputs["attention_mask"].bool(), inputs["labels"].clamp(min=0)
        right = logits.float().softmax(-1).gather(-1, labels[..., None])[..., 0]
        unsolved = ((right < _SURE) & is_cell).any(1)
        if not self.carries_answer:
            return unsolved
        # Once it has ruled out a cell of the solution, the further turns would only teach it to distrust its answers.
        guesses = logits.argmax(-1)
        return unsolved & ~((guesses != labels) & (self.tokens.to(ids)[guesses] == ids) & is_cell).any(1)

    def _further_loss(self, inputs: dict[str, Any], output: Any, spoilt: Tensor) -> Tensor:
        """Summed over the rows: for being sure of a spoilt one, and the added weight of the cells that change."""
        ids, mask, labels = (inputs[name] for name in ("input_ids", "attention_mask", "labels"))
        steps = torch.stack(output.step_logits)  # It could halt at any of them.
        loss = _SPOILT_WEIGHT * _sureness(steps[:, spoilt], mask[spoilt]).mean(0).sum()
        if self.change_weight != 1:
            changed = labels.masked_fill(self.tokens.to(ids)[labels.clamp(min=0)] == ids, IGNORED)
            losses = cross_entropy(steps, changed.expand(len(steps), -1, -1), 0.0).mean(0)
            loss = loss + (self.change_weight - 1) * (losses.sum(1) / mask.sum(1)).sum()
        return loss


def _sureness(logits: Tensor, mask: Tensor) -> Tensor:
    """The unlikelihood loss of each row's best board (Welleck et al. 2020). Doubt in one cell is enough to meet it."""
    board = (logits.float().log_softmax(-1).amax(-1) * mask).sum(-1)
    return -(1e-6 - board.expm1()).log()


def _rows(batch: dict[str, Tensor]) -> list[Row]:
    names = batch.keys() & {"input_ids", "attention_mask", "labels", "initial_state"}
    lengths = batch["attention_mask"].sum(1).tolist()
    return [{name: batch[name][at, :length] for name in names} for at, length in enumerate(lengths)]
