"""The recurrent loop, which encoder and decoder share: a step, the halting test and the weighted sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .graph_loop import can_loop_in_graph, loop_in_graph
from .layer import Block, KeyValues, Layer, new_blocks
from .masks import AttentionMetadata
from .modules import new_norm
from .packing import Tokens, lay_out
from .parts.halting import Memory, Step, Verdict, check_verdict, reads_coda
from .parts.positions import Coordinates
from .parts.registry import is_built_in
from .recorder import Recorder
from .validation import ConfigSnapshot, check_shape


class Options(NamedTuple):
    """What the caller asks of one pass."""

    num_encoder_steps: int | None = None  # None is the config's.
    num_decoder_steps: int | None = None
    halting_threshold: float | Tensor | None = None  # A graph serves every value of a tensor.
    initial_state: Tensor | None = None
    output_attentions: bool = False
    output_hidden_states: bool = False
    output_steps: bool = False
    output_final_state: bool = False
    # Drawn in training:
    extra_steps: tuple[int, int] = (0, 0)  # of the encoder and the decoder
    position_offset: Tensor | None = None
    # What a head adds:
    head: Callable[[Tensor, Tokens], Tensor] | None = None  # from the running tokens' final states to their logits
    has_labels: bool = False
    pools_rows: bool = False  # Whether its labels belong to rows, and not to tokens.


class Context(NamedTuple):
    """What stays the same during a loop."""

    cap: int
    threshold: float | Tensor
    inputs: Tensor  # (batch, length, width): the embeddings, after the prelude
    position_signal: Tensor | None  # (batch or 1, length, width)
    metadata: AttentionMetadata
    block: Block
    coda: Block | None  # if the halting rule reads the head through it
    options: Options
    recorder: Recorder


class LoopState(NamedTuple):
    """What one step hands to the next. `state`, `output` and the memory have a row for each running token."""

    number: Any  # of steps so far: an int, or a tensor in a graph
    running: Tokens | None  # None once all have halted
    metadata: AttentionMetadata
    state: Tensor
    memory: Memory  # the halting rule's own
    output: Tensor | None = None  # the weighted sum so far
    key_values: KeyValues = ()  # of all tokens, halted ones too
    coda_key_values: KeyValues = ()
    halted: dict[str, Tensor] = {}  # What halted tokens ended with, each (batch, length, ...).


def draw_extra_steps(config: UniversalTransformerConfig, options: Options) -> list[int]:
    """How far a training pass's depth lies from the cap, in the encoder and in the decoder."""
    if config.depth_distribution == "uniform":
        return [int(torch.randint(config.max_extra_steps + 1, (1,), device="cpu"))] * 2
    # Huginn's: one more than a Poisson count, whose rate is log-normal with the cap as its mean.
    caps = [getattr(options, name) or getattr(config, name) for name in ("num_encoder_steps", "num_decoder_steps")]
    rates = torch.tensor(caps, device="cpu") * (torch.randn((), device="cpu") / 2 - 1 / 8).exp()
    return [1 + int(count) - cap for count, cap in zip(torch.poisson(rates), caps, strict=True)]


def weighted_sum(output: Tensor | None, state: Tensor, verdict: Verdict) -> Tensor:
    """What the tokens put out if they stop at this state."""
    if verdict.weight is None:
        return state
    if output is None:
        return verdict.weight * state
    return torch.addcmul(output if verdict.keep is None else verdict.keep * output, verdict.weight, state)


class Recurrence(nn.Module):
    """Runs one block again and again, on the tokens that have not halted.

    This is the unit to shard or place on a device. Ranks halt at different steps, so they would gather a sharded
    layer a different number of times and hang.
    """

    _z3_leaf = True  # DeepSpeed's mark for such a unit

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.config, self.causal, self.snapshot = config, causal, ConfigSnapshot(config)
        self.is_last = causal or not config.is_encoder_decoder
        self.coordinates = Coordinates(config, steps, causal)
        self.entry = None
        if (size := config.embedding_size) is not None:
            self.entry = nn.Sequential(new_norm(config, size), nn.Linear(size, config.hidden_size, config.use_bias))
        self.prelude = nn.ModuleList(Layer(config, causal) for _ in range(config.num_prelude_layers))
        self.injection = config.part("input_injection")(config)
        self.layers = nn.ModuleList(Layer(config, causal) for _ in range(config.layers_per_step))
        self.coda = nn.ModuleList(Layer(config, causal) for _ in range(config.num_coda_layers))
        self.halting = config.part("halting")(config)
        self.is_built_in = is_built_in(type(self.halting)) and is_built_in(type(self.injection))
        self.loops_in_graphs = self.is_built_in  # A user's part may branch on the step's number, a tensor there.
        self.idle_passes: int | None = 0  # Counts until a token first reaches the steps that carry gradients.
        self.norm_between_steps = config.norm_between_steps
        normed = config.norm_position != "post" or config.norm_between_steps or config.norm_before_coda
        self.final_norm = new_norm(config) if normed else nn.Identity()

    def step(self, loop: LoopState, context: Context) -> LoopState:
        """One step of the paper's algorithm, for the tokens that still run."""
        new, verdict = self.advance(loop, context)
        tokens = new.metadata.tokens
        halting, running = tokens.split(verdict.halts, last=new.number == context.cap)
        if halting is None:
            return new
        new = self.halt(halting, running, verdict, new, context)
        if running is None:
            return new
        # A dense layout goes on computing halted tokens. They keep their earlier values, so that those stay finite.
        return new._replace(
            state=tokens.narrow(running, new.state, loop.state),
            output=None if new.output is None else tokens.narrow(running, new.output),
            memory={name: tokens.narrow(running, x, loop.memory.get(name)) for name, x in new.memory.items()},
        )

    def advance(self, loop: LoopState, context: Context) -> tuple[LoopState, Verdict]:
        """Runs the block, asks the halting rule, and adds to the weighted sum."""
        assert loop.running is not None
        tokens, number = loop.running, loop.number + 1
        metadata = loop.metadata.for_tokens(tokens, self.coordinates.positions, loop.state)

        before = self._step_input(loop.state, tokens, number, context)
        state, key_values = context.block(before, metadata, loop.key_values, number)
        if self.norm_between_steps:
            state = self.final_norm(state)
        loop = loop._replace(number=number, metadata=metadata, key_values=key_values)

        verdict, loop = self._ask_halting_rule(before, state, loop, context)
        output = None if verdict.weight is None else weighted_sum(loop.output, state, verdict)
        return loop._replace(state=state, output=output, memory=verdict.memory), verdict

    def loop(self, loop: LoopState, context: Context) -> LoopState:
        """Steps until no token runs. Only the last `backprop_steps` of the cap carry gradients."""
        if self.loops_in_graphs and not self.training and can_loop_in_graph(loop, context):
            return loop_in_graph(self, loop, context)
        detached = context.cap - (self.config.backprop_steps or context.cap)
        if detached > 0 and torch.is_grad_enabled():
            with torch.no_grad():
                while loop.running is not None and loop.number < detached:
                    loop = self.step(loop, context)
            if self.training and self.idle_passes is not None:
                self._check_that_it_learns(loop, detached)
            # A learned bias in the masks, and weights that autocast has converted, must be made again with gradients.
            loop = loop._replace(metadata=context.metadata)
            if not torch.compiler.is_compiling():
                torch.clear_autocast_cache()
        while loop.running is not None:
            loop = self.step(loop, context)
        return loop

    def _check_that_it_learns(self, loop: LoopState, detached: int) -> None:
        self.idle_passes = (self.idle_passes or 0) + 1 if loop.running is None else None
        if self.idle_passes == 16:
            raise UsageError(
                f"With `backprop_steps={self.config.backprop_steps}` gradients begin at step {detached + 1}, but in 16 "
                "passes all tokens halted before that, so the loop learns nothing. Raise `backprop_steps`, lower the "
                "cap or `halting_bias`, or set `halting='none'`."
            )

    def _step_input(self, state: Tensor, tokens: Tokens, number: Any, context: Context) -> Tensor:
        """The injection's result, plus coordinate(position, step)."""
        x = self.injection(state, tokens.pack(context.inputs), number).to(state.dtype)
        if context.position_signal is not None:
            x = x + tokens.pack(context.position_signal)
        return self.coordinates.add_step_signal(x, number, context.cap)

    def _ask_halting_rule(
        self, before: Tensor, state: Tensor, loop: LoopState, context: Context
    ) -> tuple[Verdict, LoopState]:
        options, tokens, read = context.options, loop.metadata.tokens, state
        if context.coda is not None:
            read, key_values = context.coda(self._into_coda(state), loop.metadata, loop.coda_key_values, loop.number)
            loop = loop._replace(coda_key_values=key_values)

        def head() -> Tensor:
            if self.coda and context.coda is None:
                raise UsageError(f"{type(self.halting).__name__} reads the head, but declares `reads_head = False`.")
            return options.head(self._closing_norm(read), tokens)  # type: ignore[misc]

        step = Step(
            number=loop.number,
            cap=context.cap,
            extra=options.extra_steps[self.causal],
            threshold=context.threshold,
            before=before,
            state=state,
            cached=bool(context.block.caches),
            has_labels=options.has_labels,
            head=head if self.is_last and options.head is not None else None,
            metadata=loop.metadata,
        )
        verdict = self.halting(step, loop.memory)
        if not self.is_built_in:
            check_verdict(verdict, self.halting, state.shape[0])

        context.recorder.add_verdict(verdict, state, tokens)
        if self.is_last and (context.recorder.every_step or verdict.loss_weight is not None):
            at_cap = verdict if step.last else self.halting(step._replace(cap=step.number), loop.memory)
            context.recorder.add_output(weighted_sum(loop.output, state, at_cap), tokens)
        return verdict, loop

    def halt(
        self, halting: Tokens, running: Tokens | None, verdict: Verdict, loop: LoopState, context: Context
    ) -> LoopState:
        """Puts away the results of the tokens that halt, and leaves their keys and values for the others."""
        tokens, state = loop.metadata.tokens, loop.state
        count, number = state.shape[0], loop.number
        steps = (
            number.expand(count, 1)
            if isinstance(number, Tensor)
            else state.new_full((count, 1), number, dtype=torch.int64)
        )
        output = state if loop.output is None else loop.output
        results = {"output": output, "steps": steps if verdict.steps is None else verdict.steps}
        if verdict.cost is not None:
            results["cost"] = verdict.cost
        if context.options.output_final_state and self.is_last:
            results["state"] = state
        if loop.halted and loop.halted.keys() != results.keys():
            raise UsageError("A halting rule must give a `cost` at every step or at none.")
        halted = {
            name: halting.overwrite(loop.halted.get(name), tokens.narrow(halting, x)) for name, x in results.items()
        }

        # Tokens that still run, or that come later through the cache, go on attending to the halted ones.
        key_values = loop.key_values
        attended = running is not None or (context.block.caches and (number == context.cap) is not True)
        if attended and self.config.halted_keys == "projected":
            following = self._step_input(tokens.narrow(halting, state), halting, loop.number + 1, context)
            key_values = context.block.project_halted(following, halting, loop.metadata, key_values)
        return loop._replace(running=running, halted=halted, key_values=key_values)

    def _into_coda(self, state: Tensor) -> Tensor:
        return self.final_norm(state) if self.config.norm_before_coda else state

    def _closing_norm(self, state: Tensor) -> Tensor:
        """With a norm between steps and no coda, the state has just had it."""
        return state if self.norm_between_steps and not self.coda else self.final_norm(state)

    def forward(
        self,
        embeddings: Tensor,
        metadata: AttentionMetadata,
        cap: int,
        options: Options,
        source: Tensor | None = None,
        cache: Cache | None = None,
    ) -> dict[str, Any]:
        """The prelude, the loop and the coda. `source` is the encoder's output."""
        config, position = self.config, self.coordinates.positions
        positions = metadata.new(metadata.positions)
        position.check_positions(positions)
        if hasattr(position, "start"):
            embeddings = embeddings + position.start(positions).to(embeddings.dtype)
        if self.entry is not None:
            embeddings = self.entry(embeddings).to(embeddings.dtype)
        tokens = lay_out(embeddings, metadata.new_padding_mask, metadata.padding.lengths)
        if options.output_hidden_states:  # Zero at padding, and on the way to the output, so that it has a gradient.
            embeddings = tokens.unpack(tokens.pack(embeddings))
        metadata = metadata.for_pass(config, position, options.output_attentions, embeddings.dtype)
        metadata = metadata.for_tokens(tokens, position, embeddings)
        signal = self.coordinates.position_signal(positions, options.position_offset, embeddings.dtype)
        recorder = Recorder(config, options, metadata, embeddings)
        prelude, block, coda, coda_at_each_step = new_blocks(self, metadata, source, cache, recorder)

        inputs = embeddings
        if self.prelude:
            inputs = tokens.unpack(prelude.once(tokens.pack(inputs if signal is None else inputs + signal), metadata))
        if self.is_last and options.initial_state is not None:
            check_shape("initial_state", options.initial_state, *inputs.shape)
            state = tokens.pack(options.initial_state.to(inputs))
        else:
            state = self.injection.start(tokens.pack(inputs))

        decides = cache is not None or not self.training or self.halting.decides_in_training
        read_coda = coda_at_each_step if self.is_last and decides and reads_coda(config) else None
        context = Context(
            cap,
            config.halting_threshold if options.halting_threshold is None else options.halting_threshold,
            inputs,
            signal,
            metadata,
            block,
            read_coda,
            options,
            recorder,
        )
        loop = self.loop(LoopState(0, tokens, metadata, state, self.halting.start(tokens.pack(inputs))), context)
        block.close(loop.number, loop.key_values, metadata.length)
        if read_coda is not None:
            read_coda.close(loop.number, loop.coda_key_values, metadata.length)
        recorder.skip((cap - loop.number) * len(self.layers))

        def finish(output: Tensor, coda: Block) -> Tensor:
            state = coda.once(self._into_coda(tokens.pack(output).to(embeddings.dtype)), metadata)
            return tokens.unpack(self._closing_norm(state))

        output = finish(self._with_unused_weights(loop.halted, context, source), coda)
        fields = {"last_hidden_state": output, "final_state": loop.halted.get("state"), **recorder.fields(cap)}
        if recorder.outputs:
            if self.coda and cache is not None and (isinstance(metadata.past, Tensor) or metadata.past):
                raise UsageError("With a coda, each step's output needs a pass without a filled or static cache.")
            early = [finish(each, coda_at_each_step._replace(caches=())) for each in recorder.outputs[:-1]]
            fields["step_states"] = (*early, *[output] * (cap - loop.number + 1))
        return fields | self._costs(loop.halted, metadata, options)

    def _with_unused_weights(self, halted: dict[str, Tensor], context: Context, source: Tensor | None) -> Tensor:
        """The output, tied by a factor of zero to what it may not depend on. DDP waits for every weight's gradient."""
        idle: list[Tensor] = []
        if self.training and torch.is_grad_enabled():
            if self.config.backprop_steps or context.options.initial_state is not None:
                idle = [*self.parameters(), context.inputs, *([] if source is None else [source])]
            elif "cost" not in halted:
                idle = list(self.halting.parameters())
        if not idle:
            return halted["output"]
        return halted["output"] + 0 * torch.stack([x.flatten()[0].float() for x in idle]).sum()

    def _costs(self, halted: dict[str, Tensor], metadata: AttentionMetadata, options: Options) -> dict[str, Tensor]:
        """The steps of each token, and the mean cost of each row and of each document that is packed into one."""
        steps = halted["steps"][..., 0]
        if "cost" not in halted:
            return {"ponder_steps": steps, "ponder_cost": torch.zeros(steps.shape[0], device=steps.device)}
        costs = halted["cost"][..., 0]
        fields = {"ponder_steps": steps, "ponder_cost": costs.sum(1) / (steps > 0).sum(1).clamp(min=1)}
        if options.has_labels and self.halting.cost_by_token and not options.pools_rows:
            fields["label_cost"] = costs
        elif metadata.segment_ids is not None and options.has_labels and not self.config.is_encoder_decoder:
            fields["label_cost"] = metadata.segment_means(costs)
        return fields
