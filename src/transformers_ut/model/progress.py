"""One call of `generate` as the model follows it: which rows have finished, and the steps of the new tokens."""

from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteria, StoppingCriteriaList


class Progress:
    def __init__(self, keeps_steps: bool, stock_loop: bool) -> None:
        self.keeps_steps, self.stock_loop = keeps_steps, stock_loop
        self.follows_rows = False  # Whether a row stays in its place, and gets filler once it has finished.
        self.skips_rows = False  # Whether no one sees what the model makes of that filler.
        self.finished: Tensor | None = None
        self.prompt = self.accepted = self.offered = 0  # Lengths. A draft's tokens are offered before they count.
        self.steps: list[Tensor] = []
        self.encoder_steps: Tensor | None = None

    def advance(self, steps: Tensor, new: int) -> None:
        """Notes the steps at the places whose logits gave the `new` tokens."""
        if self.keeps_steps:
            steps = steps[:, -max(self.offered - self.accepted, 0) - 1 :][:, :new].clone()
            self.steps.append(steps if self.finished is None else steps * ~self.finished.to(steps.device)[:, None])
        self.accepted += new

    def without_finished(self, mask: Tensor | None, length: int) -> Tensor | None:
        """The attention mask, with the newest token of each finished row as padding, which costs nothing."""
        if not self.skips_rows or self.finished is None or not any(self.finished.tolist()):
            return mask
        mask = self.finished.new_ones(len(self.finished), length) if mask is None else mask.clone()
        mask[:, -1] = ~self.finished
        return mask

    def report(self, output: Any, seq2seq: bool) -> None:
        rows, length = output.sequences.shape
        steps = torch.cat(self.steps, dim=1)[:, : length - self.prompt].to(output.sequences.device)
        if (beams := output.get("beam_indices")) is not None:
            steps = steps.gather(0, beams.long().clamp(min=0)) * (beams >= 0)
        output["decoder_ponder_steps" if seq2seq else "ponder_steps"] = steps
        if (encoder := self.encoder_steps) is not None:
            output["encoder_ponder_steps"] = encoder.repeat_interleave(rows // len(encoder), dim=0)


# Not an attribute of the model, which may generate in several threads, or draft for itself.
current_progress: ContextVar[Progress | None] = ContextVar("progress", default=None)


class WatchedCriteria(StoppingCriteriaList):
    def __init__(self, criteria: StoppingCriteriaList, progress: Progress) -> None:
        super().__init__(criteria)
        self.progress = progress

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        done, before = super().__call__(input_ids, scores, **kwargs), self.progress.finished
        self.progress.finished = done if before is None else before | done
        return done


class QuickProcessors(LogitsProcessorList):
    """The stock list reads each processor's signature for every token to learn what to pass."""

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Any:
        if kwargs:
            return super().__call__(input_ids, scores, **kwargs)
        for processor in self:
            scores = processor(input_ids, scores)
        return scores


class DecodedStopStrings(StoppingCriteria):
    """`stop_strings` for a small vocabulary. Transformers' own criterion needs one that can spell "abcdef"."""

    def __init__(self, tokenizer: Any, stops: str | list[str]) -> None:
        self.tokenizer, self.stops = tokenizer, [stops] if isinstance(stops, str) else list(stops)
        self.window = max(len(stop.encode()) for stop in self.stops) + 1

    @staticmethod
    def is_needed(tokenizer: Any) -> bool:
        return "abcdef" not in tokenizer.decode(tokenizer("abcdef", add_special_tokens=False)["input_ids"])

    def _ends_in_newest(self, ids: list[int]) -> bool:
        text, known = self.tokenizer.decode(ids), len(self.tokenizer.decode(ids[:-1]))
        return any(stop in text[max(known - len(stop) + 1, 0) :] for stop in self.stops)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        found = [self._ends_in_newest(ids) for ids in input_ids[:, -self.window :].tolist()]
        return torch.tensor(found, device=input_ids.device)
