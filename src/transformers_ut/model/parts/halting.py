"""The rules that say when a token is done, what it puts out, and what that costs."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...configuration_universal_transformer import UniversalTransformerConfig, check_count
from ...errors import UsageError
from ..masks import Running
from .registry import Part, register_part

Memory = dict[str, Tensor]  # A rule's own state. Each tensor has a row for each running token.
_WIDE = torch.float32  # at least, since half floats cannot add up many small probabilities
_MAX_NEIGHBOURS = 64


class Step(NamedTuple):
    """What a rule sees after the block has run. Tensors have a row for each running token."""

    index: Any  # of the step in this pass, from 1: an int, or a tensor inside a graph's loop
    limit: int  # of that index
    last: Any  # Whether it has got there.
    earlier: Tensor | None  # (count, 1): the steps of earlier passes, if the caller gave an `initial_step`
    extra: int  # How many of the cap's steps were drawn by `max_extra_steps`.
    threshold: Any  # a float, or a tensor in a graph
    before: Tensor  # (count, width): the block's input, coordinates included
    state: Tensor  # (count, width): its output
    cached: bool  # Whether the tokens of a later call will attend to these.
    has_labels: bool  # Whether the model computes the loss.
    head: Callable[[], Tensor] | None  # None in a stack with no head of its own
    running: Running

    @property
    def number(self) -> Any:
        return self.index if self.earlier is None else self.index + self.earlier

    @property
    def cap(self) -> Any:
        return self.limit if self.earlier is None else self.limit + self.earlier

    @property
    def causal(self) -> bool:
        """Whether this is the decoder."""
        return self.running.metadata.causal

    def logits(self) -> Tensor | None:
        """(count, classes): what the coda and the head make of the state, or None if this stack has no head."""
        return None if self.head is None else self.head().to(self.state.device)

    def lengths(self) -> Tensor:
        """(count, 1): how many tokens each one's document has."""
        return self.running.tokens.pack(self.running.metadata.segment_lengths())[:, None]

    def with_neighbours(self, holds: Tensor, reach: int) -> Tensor:
        """(count, 1): whether `holds` is true for all running tokens within `reach` of each, in its document."""
        tokens = self.running.tokens
        places, inside = self.running.metadata.windows(tokens.batch, reach, reach)
        missing = tokens.unpack((~holds).int()).flatten()[tokens.pack(places)] * tokens.pack(inside)
        return missing.sum(1, keepdim=True) == 0

    def whole_rows(self, holds: Tensor) -> Tensor:
        """(count, 1): whether `holds` is true for all running tokens of each one's document."""
        tokens = self.running.tokens
        missing = self.running.metadata.segment_sums(tokens.unpack((~holds).int())[..., 0])
        return tokens.pack(missing)[:, None] == 0


class Verdict(NamedTuple):
    """A rule's answer for one step. Tensors are (count, 1).

    A token's output becomes `keep * output + weight * state`, or just the state if there is no `weight`.
    """

    halts: Tensor | bool  # Which tokens stop now. At the cap all do.
    memory: Memory = {}  # for the next step
    weight: Tensor | None = None
    cost: Tensor | None = None  # The token's whole ponder cost, should it stop now.
    keep: Tensor | None = None  # None is 1.
    loss_weight: Tensor | None = None  # If given, the labels' loss is the sum over the steps' logits, weighted by this.
    steps: Tensor | None = None  # What to report as its steps, if not how many it ran.
    exit_probability: Tensor | None = None  # The chance of stopping at just this step, to report.


def check_verdict(verdict: Verdict, rule: "HaltingRule", count: int) -> None:
    """A wrong shape or type could broadcast or round to a result that looks right."""
    for name, value in zip(Verdict._fields, verdict, strict=True):
        if isinstance(value, Tensor):
            if value.shape == (count, 1) and (name != "halts" or value.dtype == torch.bool):
                continue
            found = f"{value.dtype} of shape {tuple(value.shape)}"
        elif name == "memory" or (isinstance(value, bool) if name == "halts" else value is None):
            continue
        else:
            found = repr(value)
        wanted = "a boolean tensor" if name == "halts" else "a tensor"
        raise UsageError(f"{type(rule).__name__}'s `{name}` must be {wanted} of shape ({count}, 1), got {found}.")


class HaltingRule(Part):
    """Decides which tokens stop. `forward` must not keep or change anything: it can be asked twice about one step."""

    adaptive = True  # Whether the state decides, and so `halting_threshold` matters.
    sets_depth = False  # Whether the encoder's cap is its input's length, in place of `num_encoder_steps`.
    reads_head: bool | None = None  # Whether it needs `Step.logits`, which some heads cannot give. None is perhaps.
    has_cost = True  # Whether it can give a `cost`, and so `ponder_weight` matters.
    cost_by_token = False  # Whether a label brings its own token's cost, and not the mean of its row.
    decides_in_training = True  # If not, training can spare the coda at each step.
    fills_cache = False  # Whether cached tokens always run to the cap.
    live_settings: tuple[str, ...] = ()  # Those of its settings that it reads at each call, so that they may change.

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)

    @classmethod
    def halts_rows(cls, config: UniversalTransformerConfig) -> bool:
        """Whether a document's tokens all stop together, so that none ever attends to a halted one."""
        return False

    @classmethod
    def earliest_step(cls, config: UniversalTransformerConfig) -> int:
        return 1

    @classmethod
    def idle_settings(cls, config: UniversalTransformerConfig) -> dict[str, str]:
        read = {"halting_threshold": cls.adaptive, "ponder_weight": cls.has_cost}
        read["halted_keys"] = not cls.halts_rows(config)
        idle = {name: f"where `halting` is {config.halting!r}" for name, is_read in read.items() if not is_read}
        encoder_only = not (config.is_encoder_decoder or config.is_decoder)
        cap = config.num_encoder_steps if encoder_only else config.num_decoder_steps
        if cls.earliest_step(config) >= cap + config.max_extra_steps and cls.adaptive:
            idle["halting"] = f"with a cap of {cap}: no token can halt before step {cls.earliest_step(config)}"
        return idle

    def start(self, state: Tensor) -> Memory:
        """The memory before the first step, from the tokens' embeddings, (count, width)."""
        return {}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        raise NotImplementedError


def reads_coda(config: UniversalTransformerConfig) -> bool:
    """Whether the coda runs at every step too, so that the rule can read the head."""
    return config.num_coda_layers > 0 and config.part("halting").reads_head is not False


class FixedSteps(HaltingRule):
    """Every token runs to the cap."""

    adaptive = reads_head = has_cost = False

    @classmethod
    def halts_rows(cls, config: UniversalTransformerConfig) -> bool:
        return True

    def forward(self, step: Step, memory: Memory) -> Verdict:
        return Verdict(halts=False)


class InputLength(FixedSteps):
    """Each of the encoder's rows runs as many steps as it has tokens, as in the Neural GPU."""

    sets_depth = True

    @classmethod
    def idle_settings(cls, config: UniversalTransformerConfig) -> dict[str, str]:
        sizes_table = config.step_embedding == "learned"
        return super().idle_settings(config) | ({} if sizes_table else {"num_encoder_steps": "where the input decides"})

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if config.backprop_steps or config.depth_distribution != "uniform":
            raise UsageError("`backprop_steps` and `depth_distribution` need one cap, unlike `halting='input_length'`.")

    def forward(self, step: Step, memory: Memory) -> Verdict:
        return Verdict(halts=False if step.causal else step.lengths() + step.extra <= step.index)


class AdaptiveComputationTime(HaltingRule):
    """A token halts once its halting probabilities add up to more than the threshold (Graves 2016)."""

    reads_head = False
    settings = {"halting_bias": -2.0}

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        if type(config.halting_bias) not in (int, float) or not math.isfinite(config.halting_bias):
            raise UsageError(f"`halting_bias` must be a finite number, got {config.halting_bias!r}.")

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.unit = nn.Linear(config.hidden_size, 1)
        # Read at initialisation: every token starts with nearly the same probability, which the bias sets.
        self.unit.__dict__.update(init_gain=0.1, init_bias=config.halting_bias)

    def probability(self, x: Tensor) -> Tensor:
        return self.unit(x).to(torch.promote_types(x.dtype, _WIDE)).sigmoid()

    def start(self, state: Tensor) -> Memory:
        return {"total": state.new_zeros(state.shape[0], 1, dtype=torch.promote_types(state.dtype, _WIDE))}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        p = self.probability(F.layer_norm(step.state, step.state.shape[-1:]))
        total, remainder = memory["total"] + p, 1 - memory["total"]
        halts = total > step.threshold if step.last is False else (total > step.threshold) | step.last
        # `where` even when all halt: it keeps the unit in the graph, so every rank reduces the same gradients.
        return Verdict(halts, {"total": total}, torch.where(halts, remainder, p), cost=remainder + step.index)


class Accumulated(AdaptiveComputationTime):
    """ACT as in the authors' tensor2tensor code. The unit reads the block's input, and the cap forces no halt.

    Halting ends only a token's output. Its state goes on changing, and the others attend to that, so a row runs until
    its last token has halted. For a cache it runs to the cap, since a later token may get there.
    """

    fills_cache = True

    @classmethod
    def halts_rows(cls, config: UniversalTransformerConfig) -> bool:
        return True

    def start(self, state: Tensor) -> Memory:
        zeros = super().start(state)["total"]
        return {"total": zeros, "remainder": zeros, "steps": zeros.long()}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        p = self.probability(step.before)
        counting = memory["total"] <= step.threshold
        total, steps = memory["total"] + p, memory["steps"] + counting
        over = total > step.threshold
        remainder = torch.where(counting & over, 1 - memory["total"], memory["remainder"])
        return Verdict(
            halts=False if step.cached else step.whole_rows(over),
            memory={"total": total, "remainder": remainder, "steps": steps},
            weight=torch.where(over, remainder, p) * counting,
            cost=steps + remainder,
            steps=steps,
        )


class Basic(Accumulated):
    """The default of that code: each step's weight also takes its share from the earlier steps."""

    def forward(self, step: Step, memory: Memory) -> Verdict:
        verdict = super().forward(step, memory)
        assert verdict.weight is not None
        return verdict._replace(keep=1 - verdict.weight)


def step_shares(cap: int, exponent: float, like: Tensor) -> Tensor:
    """Each step's share of the loss."""
    steps = torch.arange(1, cap + 1, dtype=torch.promote_types(like.dtype, _WIDE), device=like.device)
    return F.normalize((steps / cap) ** exponent, p=1, dim=0)


class Confidence(HaltingRule):
    """Trains every step to give the answer. A token halts once the head has been sure for a while.

    In training it halts only with `halting_in_training`, from which the others learn to attend to halted tokens.
    With `halting_whole_rows` a row's tokens halt together, so that each can change its answer until all are sure.
    With `halting_neighbours` a token waits only for so many on each side, whose answers depend on it the most.
    `halting_dropout` is the share of training rows that run on regardless, so that late steps know easy tokens too.
    Step t's share of the loss goes with t ** `step_loss_exponent`.
    """

    reads_head, has_cost = True, False
    settings = {
        "halting_patience": 2,
        "halting_in_training": False,
        "halting_whole_rows": False,
        "halting_neighbours": 0,
        "halting_dropout": None,
        "step_loss_exponent": 0.0,
    }
    live_settings = ("halting_patience", "halting_neighbours", "halting_dropout", "step_loss_exponent")

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.config, self.decides_in_training = config, config.halting_in_training

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        for name in ("halting_in_training", "halting_whole_rows"):
            if not isinstance(value := getattr(config, name), bool):
                raise UsageError(f"`{name}` must be True or False, got {value!r}.")
        if config.halting_dropout is None and config.halting_in_training:
            config.halting_dropout = 0.25  # With none, a higher threshold than in training can give far worse answers.
        for name, most in (("halting_dropout", 1), ("step_loss_exponent", 16)):
            if type(value := getattr(config, name) or 0) not in (int, float) or not 0 <= value <= most:
                raise UsageError(f"`{name}` must be a number from 0 to {most}, got {value!r}.")
        check_count("halting_patience", config.halting_patience)
        if type(reach := config.halting_neighbours) is not int or not 0 <= reach <= _MAX_NEIGHBOURS:
            raise UsageError(f"`halting_neighbours` must be an integer from 0 to {_MAX_NEIGHBOURS}, got {reach!r}.")

    @classmethod
    def halts_rows(cls, config: UniversalTransformerConfig) -> bool:
        return config.halting_whole_rows

    @classmethod
    def earliest_step(cls, config: UniversalTransformerConfig) -> int:
        return config.halting_patience

    @classmethod
    def idle_settings(cls, config: UniversalTransformerConfig) -> dict[str, str]:
        read = config.halting_in_training or config.halting_dropout == 0
        idle = {} if read else {"halting_dropout": "without `halting_in_training`"}
        if config.halting_whole_rows and config.halting_neighbours:
            idle["halting_neighbours"] = "with `halting_whole_rows`"
        return super().idle_settings(config) | idle

    def start(self, state: Tensor) -> Memory:
        return {"streak": state.new_zeros(state.shape[0], 1, dtype=torch.int64)}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if not self.training:
            return self._decide(step, memory)
        verdict = self._decide_in_training(step, memory) if self.config.halting_in_training else Verdict(False, memory)
        shares = step_shares(step.limit, self.config.step_loss_exponent, step.state)
        # A token that halts gives this answer at all later steps too.
        later = torch.ones_like(memory["streak"]) * verdict.halts * shares[step.index :].sum()
        return verdict._replace(loss_weight=shares[step.index - 1] + later)

    def _decide_in_training(self, step: Step, memory: Memory) -> Verdict:
        verdict, tokens = self._decide(step, memory), step.running.tokens
        if not (share := self.config.halting_dropout):
            return verdict
        if (may_halt := memory.get("may_halt")) is None:
            rows = torch.rand(tokens.batch, 1, 1, device=step.state.device) >= share
            may_halt = tokens.pack(rows.expand(-1, tokens.length, -1))
        return Verdict(may_halt & verdict.halts, verdict.memory | {"may_halt": may_halt})

    def _decide(self, step: Step, memory: Memory) -> Verdict:
        if step.last is True or (logits := step.logits()) is None:
            return Verdict(False, memory)
        sure = (
            logits.softmax(-1, dtype=torch.promote_types(logits.dtype, _WIDE)).amax(-1, keepdim=True) > step.threshold
        )
        kept = self._count(sure, logits, memory)
        halts = kept["streak"] >= self.config.halting_patience
        whole, reach = self.config.halting_whole_rows, self.config.halting_neighbours
        if whole or reach:
            if step.causal:
                name = "halting_whole_rows" if whole else "halting_neighbours"
                raise UsageError(f"`{name}` is for an encoder. A decoder's token cannot wait for later ones.")
            halts = step.whole_rows(halts) if whole else step.with_neighbours(halts, reach)
        return Verdict(halts, kept)

    def _count(self, sure: Tensor, logits: Tensor, memory: Memory) -> Memory:
        return {"streak": (memory["streak"] + 1) * sure}


class Stable(Confidence):
    """As `confidence`, but the head must be sure of one and the same answer, as in PABEE (Zhou et al. 2020).

    A model that solves by elimination is sure at every step, and done only when nothing changes.
    """

    def start(self, state: Tensor) -> Memory:
        return (memory := super().start(state)) | {"answer": memory["streak"] - 1}

    def _count(self, sure: Tensor, logits: Tensor, memory: Memory) -> Memory:
        answer = logits.argmax(-1, keepdim=True)
        return {"streak": (memory["streak"] * (answer == memory["answer"]) + 1) * sure, "answer": answer}


class ExitGate(AdaptiveComputationTime):
    """Ouro's (Zhu et al. 2025): each step gives the chance of leaving there, for a token that has come so far.

    A token halts once its exit probabilities add up to the threshold. Training runs every step, weighs each step's loss
    by its probability, and rewards the entropy of those.
    """

    cost_by_token = True

    def __init__(self, config: UniversalTransformerConfig) -> None:
        super().__init__(config)
        self.has_two_stacks = config.is_encoder_decoder

    @classmethod
    def check(cls, config: UniversalTransformerConfig) -> None:
        super().check(config)
        if config.loss_at_every_step:
            raise UsageError("`halting='gate'` weighs each step's loss itself, so `loss_at_every_step` must be False.")

    def start(self, state: Tensor) -> Memory:
        zeros = super().start(state)["total"]
        return {"left": zeros + 1, "cost": zeros}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if self.has_two_stacks and not step.causal:  # This encoder has no loss of its own to learn a gate from.
            return Verdict(False, memory)
        p = memory["left"] * torch.maximum(self.probability(step.state), torch.zeros_like(memory["left"]) + step.last)
        left, cost = memory["left"] - p, memory["cost"] + p * p.clamp(min=1e-12).log()
        verdict = Verdict(False, {"left": left, "cost": cost}, exit_probability=p)
        if self.training:
            return verdict._replace(cost=cost, loss_weight=p) if step.has_labels else verdict
        # A threshold of 1 runs every step, even where the sum is rounded up to it.
        return verdict._replace(halts=(1 - left >= step.threshold) & (step.threshold < 1))


class _ComparesSteps(HaltingRule):
    """Has no weights, and so suits any trained model. Training runs every step."""

    has_cost = decides_in_training = False

    @classmethod
    def earliest_step(cls, config: UniversalTransformerConfig) -> int:
        return 2


class Converged(_ComparesSteps):
    """A token halts once a step moves its state by less than 1 - threshold of its length."""

    reads_head = False

    def start(self, state: Tensor) -> Memory:
        return {"previous": state}

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if self.training:
            return Verdict(False, memory)
        state = step.state.to(torch.promote_types(step.state.dtype, _WIDE))
        moved, length = (state - memory["previous"]).norm(dim=-1, keepdim=True), state.norm(dim=-1, keepdim=True)
        return Verdict((moved < (1 - step.threshold) * length) & (step.index > 1), {"previous": step.state})


class KLDivergence(_ComparesSteps):
    """A token halts once a step moves the head's distribution by less than 1 - threshold."""

    reads_head = True

    def forward(self, step: Step, memory: Memory) -> Verdict:
        if self.training or step.last is True or (logits := step.logits()) is None:
            return Verdict(False, memory)
        current = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, _WIDE))
        previous = memory.get("previous", current)
        divergence = (previous.exp() * (previous - current)).sum(-1, keepdim=True).clamp(min=0)
        return Verdict((divergence < 1 - step.threshold) & (step.index > 1), {"previous": current})


def register_halting_rule(name: str, cls: type[HaltingRule]) -> None:
    """Makes `halting=name` choose this class."""
    register_part("halting", HaltingRule, name, cls)


register_halting_rule("act", AdaptiveComputationTime)
register_halting_rule("none", FixedSteps)
register_halting_rule("input_length", InputLength)
register_halting_rule("basic", Basic)
register_halting_rule("accumulated", Accumulated)
register_halting_rule("confidence", Confidence)
register_halting_rule("stable", Stable)
register_halting_rule("gate", ExitGate)
register_halting_rule("converged", Converged)
register_halting_rule("kl", KLDivergence)
