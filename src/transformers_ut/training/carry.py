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

from ..configuration_universal_transformer import check_count, part_name
from ..data.symbols import empty_cells, symbol_ids
from ..errors import UsageError, listed
from ..inference.heads import Head, Symbols
from ..inference.heads.labels import names_of
from ..inference.settings import convert
from ..model.validation import IGNORED
from .trainer import CheckedTrainer

_REVEAL = 0.25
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
    permute_symbols: bool = False

    def __post_init__(self) -> None:
        check_count("steps_per_update", self.steps_per_update)
        check_count("carry_updates", self.carry_updates)
        if type(self.carry_pool) is not int or self.carry_pool < 0:
            raise UsageError(f"`carry_pool` must be an integer of at least 0, got {self.carry_pool!r}.")
        if not 0 <= (self.reveal or 0) <= 1:
            raise UsageError(f"`reveal` must be a number from 0 to 1, got {self.reveal}.")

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
        starts_blank = config.state_init != "input" or part_name(config.input_injection) == "add"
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
            reveals = " In training, some are given away, so that there are easy rows too. `reveal` 0 turns that off."
            logger.info(f"Empty cells are {listed(empty)}.{reveals * (recipe.reveal != 0)}")
        elif recipe.reveal:
            raise UsageError("`reveal` needs rows whose solutions fill in the empty cells and keep the others.")
        self.recipe = recipe
        self.tokens, self.empty = (  # the token of each label, and those of an empty cell
            torch.tensor([ids[0] for ids in symbol_ids(self.processing_class, symbols)] if symbols else [])
            for symbols in (names_of(self.model.config), empty)
        )
        self.steps, self.turns = recipe.steps(self.model.config), recipe.turns(self.model.config)
        self.carried: list[Row] = []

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
        # Squared, so that most rows stay nearly as hard as they are.
        share = (_REVEAL if self.recipe.reveal is None else self.recipe.reveal) * random.random() ** 2
        revealed = torch.isin(ids, self.empty) & torch.from_numpy(random.random(len(ids)) < share)
        ids = torch.where(revealed, self.tokens[labels], ids)
        if self.recipe.permute_symbols:
            order = torch.from_numpy(random.permutation(len(self.tokens)))
            renamed = torch.arange(self.model.config.vocab_size)
            renamed[self.tokens] = self.tokens[order]
            ids, labels = renamed[ids], order[labels]
        return {"input_ids": ids, "labels": labels, "turns": 0}

    def _batch(self, rows: list[Row]) -> dict[str, Tensor]:
        def padded(name: str, value: int) -> Tensor:
            return pad_sequence([row[name].to(self.args.device) for row in rows], True, value)

        labels = padded("labels", IGNORED)
        batch = {"input_ids": padded("input_ids", self.model.config.pad_token_id), "labels": labels}
        batch |= {"attention_mask": (labels != IGNORED).long(), "turns": torch.tensor([row["turns"] for row in rows])}
        if self.turns > 1:
            rows = [
                {"initial_state": torch.zeros(len(row["labels"]), self.model.config.hidden_size)} | row for row in rows
            ]
            batch["initial_state"] = padded("initial_state", 0)
        return batch

    def one_pass(self, model: Any, inputs: dict[str, Any], **kwargs: Any) -> tuple[Tensor, Any]:
        """The validation loss too is that of one turn, since a loss at each of hundreds of steps would take minutes."""
        turns = inputs.pop("turns", None)
        if carries := "initial_state" in inputs:
            state = inputs["initial_state"]
            first = self.model.model.encoder.recurrence.injection.start(torch.zeros_like(state).flatten(0, 1))
            inputs["initial_state"] = torch.where(turns[:, None, None] > 0, state, first.view_as(state))
            inputs["initial_step"] = turns.to(state.device) * self.steps
        options = {"num_encoder_steps": self.steps, "output_final_state": carries}
        loss, output = super().one_pass(model, inputs | options, **kwargs)
        if carries:
            right = output.logits.float().softmax(-1).gather(-1, inputs["labels"].clamp(min=0)[..., None])[..., 0]
            unsolved = ((right < _SURE) & inputs["attention_mask"].bool()).any(1)
            goes_on = (unsolved & (turns + 1 < self.turns)).tolist()
            rows = _rows(inputs | {"initial_state": output.final_state.detach().float()})
            self.carried += [
                row | {"turns": turn + 1} for row, turn, on in zip(rows, turns.tolist(), goes_on, strict=True) if on
            ]
        return loss, output


def _rows(batch: dict[str, Tensor]) -> list[Row]:
    names = batch.keys() & {"input_ids", "labels", "initial_state"}
    lengths = batch["attention_mask"].sum(1).tolist()
    return [{name: batch[name][at, :length] for name in names} for at, length in enumerate(lengths)]
