"""What every head does around its own layers: it reads the stacks' output, at every step if need be, and scores it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..configuration_universal_transformer import UniversalTransformerConfig
from .body import UniversalTransformerModel
from .call import Call
from .losses import cost_by_labels, cross_entropy, total_loss
from .outputs import with_ponder_loss
from .pretrained import UniversalTransformerPreTrainedModel
from .tokens import Dense, Packed, Tokens, lay_out
from .validation import IGNORED, check_shape

_NOT_FOR_CALLERS = ("last_hidden_state", "ponder_cost", "step_states", "loss_weights", "document_excess")
# More logits than this are made in pieces, so that they are held once. In training, pieces slow the backward pass.
_MAX_LOGITS = {False: 2**23, True: 2**26}
_PIECES = 8


class Reading(NamedTuple):
    """How a head turns states into logits and each label's loss, and how many labels each row has."""

    read: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    counts: Tensor | None = None  # None without labels
    labelled: Tensor | None = None  # Which tokens have one, if labels belong to tokens.


def _refuse_sharded_head(states: Tensor, tokens: Tokens) -> Tensor:
    """FSDP2 makes one unit of tied embeddings, and ranks that read it at different steps would hang."""
    raise ValueError(
        "Under FSDP, a halting rule cannot read a tied head in training, as `halting_in_training` does. "
        "Use DDP, or `tie_word_embeddings=False`."
    )


class Head(UniversalTransformerPreTrainedModel):
    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.model = UniversalTransformerModel(self.config)

    def logits_of(self, states: Tensor, tokens: Tokens) -> Tensor:
        """(count, width) -> (count, classes). A halting rule may ask for these at any step."""
        raise NotImplementedError

    def _is_sharded(self) -> bool:
        """Whether the head is a unit of FSDP2 in training. Then every rank must call it as often, or they hang."""
        return self.training and hasattr(self.get_output_embeddings(), "unshard")

    def begin(self, kwargs: dict[str, Any], scored: bool, *settings: Any) -> Call:
        self.check_config()
        head = _refuse_sharded_head if self._is_sharded() and self.config.tie_word_embeddings else self.logits_of
        return Call.of(self.config, kwargs, *settings)._replace(head=head, scored=scored)

    def by_token(self, body: Any, steps: Tensor | None, labels: Tensor | None, classes: int) -> Reading:
        """For a head with a label for each token. Padding, which `steps` marks, costs nothing and has zero logits."""
        states = body.last_hidden_state
        real = None if steps is None else (steps > 0).to(states.device)
        tokens = lay_out(states, real, getattr(body, "row_lengths", None))
        if labels is None:
            return Reading(lambda states: self._read_tokens(states, tokens, None, classes))
        check_shape("labels", labels, *states.shape[:2])
        targets = labels.to(states.device) if real is None else labels.to(states.device).masked_fill(~real, IGNORED)
        labelled = targets != IGNORED
        return Reading(lambda states: self._read_tokens(states, tokens, targets, classes), labelled.sum(1), labelled)

    def _read_tokens(
        self, states: Tensor, tokens: Tokens, labels: Tensor | None, classes: int
    ) -> tuple[Tensor, Tensor | None]:
        smoothing = self.config.label_smoothing
        if not isinstance(tokens, Packed) or tokens.index is None:
            logits = self.logits_of(tokens.pack(states), tokens).to(states.device)
            if isinstance(tokens, Dense) and tokens.mask is not None:
                logits = logits.masked_fill_(~tokens.mask[:, None], 0)
            logits = logits.view(*states.shape[:2], -1)
            return logits, None if labels is None else cross_entropy(logits, labels, smoothing)
        grid: Any = None
        losses = None
        large = len(tokens.index) * classes > _MAX_LOGITS[self.training]
        for part in tokens.index.chunk(_PIECES if large and not self._is_sharded() else 1):
            piece = Packed(tokens.batch, tokens.length, index=part)
            logits = self.logits_of(piece.pack(states), piece).to(states.device)
            if labels is not None:
                losses = piece.unpack(cross_entropy(logits, piece.pack(labels), smoothing), losses)
            grid = piece.unpack(logits) if grid is None else piece.put(grid, logits)
        return grid, losses

    def finish(self, body: Any, call: Call, reading: Reading, items: Any) -> tuple[dict[str, Any], Tensor]:
        """The fields of the head's output, and `ponder_loss`."""
        fields = {name: value for name, value in body.items() if name not in _NOT_FOR_CALLERS}
        fields["logits"], losses = reading.read(body.last_hidden_state)
        stepwise = losses is not None and (self.config.loss_at_every_step or body.loss_weights is not None)
        if call.steps or stepwise:
            # Once all tokens have halted, the further steps hold the last one's very tensor.
            last, known = (fields["logits"], losses), None if self._is_sharded() else body.last_hidden_state
            steps = [last if states is known else reading.read(states) for states in body.step_states[:-1]] + [last]
            if call.steps:
                fields["step_logits"] = tuple(logits for logits, _ in steps)
            if stepwise:
                losses = self._over_steps(torch.stack([each for _, each in steps], dim=-1), body, call)  # type: ignore[misc]
        if losses is None or reading.counts is None:
            return fields, body.ponder_loss
        weight, cost = self.model.ponder_weight(), cost_by_labels(body, reading.labelled)
        fields["loss"], ponder_loss = total_loss(losses.sum(), reading.counts, cost, weight, items)
        return fields, ponder_loss

    def _over_steps(self, losses: Tensor, body: Any, call: Call) -> Tensor:
        """(batch, labels, steps) -> (batch, labels)"""
        if self.config.loss_at_every_step:
            return losses.mean(-1)
        weights = body.loss_weights.to(losses.device)
        if call.by_row:
            weights = weights.sum(1, keepdim=True) / (body.ponder_steps > 0).sum(1).clamp(min=1)[:, None, None]
        return (losses * weights).sum(-1)

    def result(self, kind: Callable[..., Any], body: Any, call: Call, reading: Reading, items: Any) -> Any:
        fields, ponder_loss = self.finish(body, call, reading, items)
        return with_ponder_loss(kind(**fields), ponder_loss, self.training or call.scored)
