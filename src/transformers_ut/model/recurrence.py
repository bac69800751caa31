"""The recurrent loop, which encoder and decoder share: a step, the halting test and the weighted sum."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..configuration_universal_transformer import UniversalTransformerConfig
from ..errors import UsageError
from .cache import turns_of
from .forward_pass import Pass, new_pass
from .layer import Block, KeyValues, Layer, Layers
from .masks import Running, running_tokens
from .metadata import AttentionMetadata
from .modules import new_norm
from .packing import Tokens
from .parts.halting import Memory, Step, Verdict, check_verdict
from .parts.injection import side_by_side
from .parts.positions import Coordinates
from .parts.registry import is_built_in
from .validation import ConfigSnapshot, check_shape


class LoopState(NamedTuple):
    """What one step hands to the next. `state`, `output` and the memories have a row for each running token."""

    number: Any  # of steps so far: an int, or a tensor in a graph
    running: Any  # `Running`, or None once all have halted
    inputs: Tensor  # (batch, length, width): what the prelude made of the embeddings
    state: Tensor
    memory: Memory  # the halting rule's own
    injection_memory: Memory
    output: Tensor | None = None  # the weighted sum so far
    key_values: KeyValues = ()  # of all tokens, halted ones too
    coda_key_values: KeyValues = ()
    halted: dict[str, Tensor] = {}  # What halted tokens ended with, each (batch, length, ...).


def draw_extra_steps(config: UniversalTransformerConfig, caps: list[int | None]) -> list[int]:
    """How far a training pass's depth lies from the encoder's and the decoder's cap. None is the config's."""
    if config.depth_distribution == "uniform":
        return [int(torch.randint(config.max_extra_steps + 1, (1,), device="cpu"))] * 2
    # Huginn's: one more than a Poisson count, whose rate is log-normal with the cap as its mean.
    means = [caps[0] or config.num_encoder_steps, caps[1] or config.num_decoder_steps]
    rates = torch.tensor(means, device="cpu") * (torch.randn((), device="cpu") / 2 - 1 / 8).exp()
    return [1 + int(count) - mean for count, mean in zip(torch.poisson(rates), means, strict=True)]


def weighted_sum(output: Tensor | None, state: Tensor, verdict: Verdict) -> Tensor:
    """What the tokens put out if they stop at this state."""
    if verdict.weight is None:
        return state
    if output is None:
        return verdict.weight * state
    return torch.addcmul(output if verdict.keep is None else verdict.keep * output, verdict.weight, state)


def _number(tokens: Tokens, loop: LoopState, context: Pass) -> Any:
    """Of the next step, for these tokens. It counts on from earlier passes."""
    return loop.number + (1 if context.initial_step is None else 1 + tokens.pack(context.initial_step))


class Recurrence(nn.Module):
    """Runs one block again and again, or several in turn, on the tokens that have not halted."""

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.config, self.causal, self.snapshot = config, causal, ConfigSnapshot(config)
        self.is_last = causal or not config.is_encoder_decoder
        self.coordinates = Coordinates(config, steps, causal)
        self.entry = None
        if (size := config.embedding_size) is not None:
            self.entry = nn.Sequential(new_norm(config, size), nn.Linear(size, config.hidden_size, config.use_bias))
        elif config.embedding_norm:
            self.entry = nn.Sequential(new_norm(config))
        self.prelude = Layers(Layer(config, causal) for _ in range(config.num_prelude_layers))
        self.injection = config.part("input_injection")(config)
        self.layers = Layers(Layer(config, causal) for _ in range(config.num_blocks * config.layers_per_step))
        self.coda = Layers(Layer(config, causal) for _ in range(config.num_coda_layers))
        self.halting = config.part("halting")(config)
        self.is_built_in = is_built_in(type(self.halting)) and is_built_in(type(self.injection))
        self.loops_in_graphs = self.is_built_in  # A user's part may branch on the step's number, a tensor there.
        self.idle_passes: int | None = 0  # Counts until a token first reaches the steps that carry gradients.
        self.norm_between_steps = config.norm_between_steps
        normed = config.norm_position != "post" or config.norm_between_steps or config.norm_before_coda
        self.final_norm = new_norm(config) if normed else nn.Identity()

    def step(self, loop: LoopState, context: Pass) -> LoopState:
        """One step of the paper's algorithm, for the tokens that still run."""
        new, verdict = self.advance(loop, context)
        tokens = loop.running.tokens
        halting, staying = tokens.split(verdict.halts, last=new.number == context.cap)
        if halting is None:
            return new
        new = self.halt(halting, staying is not None, verdict, new, context)
        if staying is None:
            return new._replace(running=None)
        # A dense layout goes on computing halted tokens. They keep their earlier values, so that those stay finite.
        return new._replace(
            running=running_tokens(staying, context, loop.running),
            state=tokens.narrow(staying, new.state, loop.state),
            output=None if new.output is None else tokens.narrow(staying, new.output),
            memory={name: tokens.narrow(staying, x, loop.memory.get(name)) for name, x in new.memory.items()},
            injection_memory={
                name: tokens.narrow(staying, x, loop.injection_memory[name]) for name, x in new.injection_memory.items()
            },
        )

    def advance(self, loop: LoopState, context: Pass) -> tuple[LoopState, Verdict]:
        """Runs the block, asks the halting rule, and adds to the weighted sum."""
        before = self._step_input(loop.running.tokens, loop, context)
        block, turns, shown = context.blocks[0], loop.number, loop.key_values
        if (count := len(context.blocks)) > 1:
            block = context.blocks[context.graph_block if isinstance(turns, Tensor) else turns % count]
            turns, shown = turns // count, self._shown_to(block, loop, loop.running.tokens, context)
        state, key_values = block(before, loop.running, shown, turns + 1)
        memory = loop.injection_memory
        if self.injection.updates:
            state, memory = self.injection.next_state(
                loop.state, state, _number(loop.running.tokens, loop, context), memory
            )
        if self.norm_between_steps:
            state = self.final_norm(state)
        loop = loop._replace(number=loop.number + 1, state=state, injection_memory=memory, key_values=key_values)

        verdict, loop = self._ask_halting_rule(before, loop, context)
        output = None if verdict.weight is None else weighted_sum(loop.output, state, verdict)
        return loop._replace(output=output, memory=verdict.memory), verdict

    def _shown_to(self, block: Block, loop: LoopState, tokens: Tokens, context: Pass) -> KeyValues:
        """Where blocks take turns, each makes its own keys and values of the halted tokens that `tokens` may see."""
        if "following" not in loop.halted:
            return loop.key_values
        seen = loop.halted["steps"][..., 0] > 0
        if not context.is_cached:
            seen = seen & tokens.padding_mask(seen.device).any(1, keepdim=True)
        if (halted := tokens.at(seen)) is None:
            return loop.key_values
        return block.halt(halted.pack(loop.halted["following"]), halted, context.rotary, loop.key_values)

    def loop(self, loop: LoopState, context: Pass) -> LoopState:
        """Steps until no token runs. Only the last `backprop_steps` of the cap carry gradients."""
        detached = context.cap - (self.config.backprop_steps or context.cap)
        if detached > 0 and torch.is_grad_enabled():
            with torch.no_grad():
                while loop.running is not None and loop.number < detached:
                    loop = self.step(loop, context)
            if self.training and self.idle_passes is not None:
                self._check_that_it_learns(loop, detached)
            # A learned bias in the masks, and weights that autocast has converted, must be made again with gradients.
            if not torch.compiler.is_compiling():
                torch.clear_autocast_cache()
            loop = loop._replace(running=loop.running and running_tokens(loop.running.tokens, context))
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

    def _step_input(self, tokens: Tokens, loop: LoopState, context: Pass) -> Tensor:
        """What some running tokens read at the next step: the injection's result, plus coordinate(position, step)."""
        state, memory, running = loop.state, loop.injection_memory, loop.running.tokens
        if tokens is not running:
            state, memory = (
                running.narrow(tokens, state),
                {name: running.narrow(tokens, x) for name, x in memory.items()},
            )
        number = loop.number + 1 if context.initial_step is None else _number(tokens, loop, context)
        further: dict[str, Any] = {"memory": memory} if self.injection.remembers else {}
        if self.injection.reads_head and context.head is not None:
            further["logits"] = context.head(self._read_out(state, loop.running, context.coda)[0], tokens)
        x = self.injection(state, tokens.pack(loop.inputs), number, **further).to(state.dtype)
        if context.position_signal is not None:
            x = x + tokens.pack(context.position_signal)
        return self.coordinates.add_step_signal(x, number, context.cap)

    def _ask_halting_rule(self, before: Tensor, loop: LoopState, context: Pass) -> tuple[Verdict, LoopState]:
        state, tokens, recorder, read = loop.state, loop.running.tokens, context.recorder, None
        if context.coda_in_loop is not None:
            read, key_values = self._read_out(
                state, loop.running, context.coda_in_loop, loop.coda_key_values, loop.number
            )
            loop = loop._replace(coda_key_values=key_values)

        def head() -> Tensor:
            if self.coda and read is None:
                raise UsageError(f"{type(self.halting).__name__} reads the head, but declares `reads_head = False`.")
            assert context.head is not None
            return context.head(self._read_out(state, loop.running, context.coda)[0] if read is None else read, tokens)

        step = Step(
            index=loop.number,
            limit=context.cap,
            last=loop.number == context.cap,
            earlier=None if context.initial_step is None else tokens.pack(context.initial_step),
            extra=context.extra_steps,
            threshold=context.threshold,
            before=before,
            state=state,
            cached=context.is_cached,
            has_labels=context.has_labels,
            head=None if context.head is None else head,
            running=loop.running,
        )
        verdict = self.halting(step, loop.memory)
        if not self.is_built_in:
            check_verdict(verdict, self.halting, state.shape[0])

        if recorder.every_step or verdict.loss_weight is not None:
            recorder.add_verdict(verdict, state, tokens)
            if self.is_last:
                at_cap = verdict if step.last else self.halting(step._replace(limit=step.index, last=True), loop.memory)
                recorder.add_output(weighted_sum(loop.output, state, at_cap), tokens)
        return verdict, loop

    def halt(self, halting: Tokens, others_run: bool, verdict: Verdict, loop: LoopState, context: Pass) -> LoopState:
        """Puts away the results of the tokens that halt, and leaves their keys and values for the others."""
        tokens, state, number = loop.running.tokens, loop.state, loop.number
        steps = (
            state.new_zeros((state.shape[0], 1), dtype=torch.int64) + number if verdict.steps is None else verdict.steps
        )
        results = {"output": state if loop.output is None else loop.output, "steps": steps}
        if verdict.cost is not None:
            results["cost"] = verdict.cost
        if context.recorder.final_state and self.is_last:
            results["state"] = side_by_side(state, loop.injection_memory)
        if loop.halted and ("cost" in loop.halted) != ("cost" in results):
            raise UsageError("A halting rule must give a `cost` at every step or at none.")
        halted = loop.halted | {
            name: halting.overwrite(loop.halted.get(name), tokens.narrow(halting, x)) for name, x in results.items()
        }

        # Tokens that still run, or that come later through the cache, go on attending to the halted ones.
        key_values = loop.key_values
        attended = others_run or (context.is_cached and (number == context.cap) is not True)
        if attended and self.config.self_attention and self.config.halted_keys != "last":
            following = self._step_input(halting, loop, context)
            if len(context.blocks) == 1:
                key_values = context.blocks[0].halt(following, halting, context.rotary, key_values)
            else:  # Not now, since the row may be done before a block has its turn.
                halted["following"] = halting.overwrite(halted.get("following"), following)
        return loop._replace(halted=halted, key_values=key_values)

    def _read_out(
        self, state: Tensor, running: Running, coda: Block, key_values: KeyValues = (), step: Any = 1
    ) -> tuple[Tensor, KeyValues]:
        """What a head reads of the loop's output: the coda and the closing norm."""
        if not self.coda:  # With a norm between steps, the state has just had it.
            return state if self.norm_between_steps else self.final_norm(state), ()
        state, key_values = coda(
            self.final_norm(state) if self.config.norm_before_coda else state, running, key_values, step
        )
        return self.final_norm(state), key_values

    def forward(
        self,
        embeddings: Tensor,
        metadata: AttentionMetadata,
        run_loop: Callable[["Recurrence", LoopState, Pass], LoopState] | None = None,
        initial_state: Tensor | None = None,
        **settings: Any,
    ) -> dict[str, Any]:
        """The prelude, the loop and the coda. `settings` are those of `new_pass`; `run_loop` stands in for `loop`."""
        context = new_pass(self, embeddings, metadata, **settings)
        first, prelude_key_values = self._start(embeddings, initial_state, context)
        loop = (run_loop or Recurrence.loop)(self, first, context)

        tokens, recorder, skipped = first.running.tokens, context.recorder, context.cap - loop.number
        if not recorder.is_idle:
            recorder.skip(skipped * self.config.layers_per_step)
        output, cut_off = loop.halted["output"], self.config.backprop_steps or initial_state is not None
        if self.training and not tokens.in_lockstep:
            idle = [
                weight
                for block in context.blocks[loop.number :]
                for layer in block.layers
                for weight in layer.parameters()
            ]
            idle += [] if "cost" in loop.halted else self.halting.parameters()
            inputs = [first.inputs, *settings.get("source", ())[:1]]
            if idle := [*self.parameters(), *inputs] if cut_off else idle:  # DDP waits for every weight's gradient.
                output = output + 0 * torch.stack([x.flatten()[0].float().to(output.device) for x in idle]).sum()
        output, coda_key_values = self._read_out(tokens.pack(output).to(context.dtype), first.running, context.coda)
        if context.is_cached:
            context.prelude.close(1, prelude_key_values, metadata.length)
            self._close_blocks(loop, tokens, context)
            context.coda.close(1, coda_key_values, metadata.length)
            if context.coda_in_loop is not None:
                context.coda_in_loop.close(loop.number, loop.coda_key_values, metadata.length)

        fields = {"last_hidden_state": tokens.unpack(output), "final_state": loop.halted.get("state")}
        if not recorder.is_idle or recorder.outputs:
            fields |= recorder.fields(context.cap)
        if recorder.outputs:
            early = self._step_states(first.running, context)
            fields["step_states"] = (*early, *[fields["last_hidden_state"]] * (skipped + 1))
        return fields | self._costs(loop.halted, context)

    def _close_blocks(self, loop: LoopState, tokens: Tokens, context: Pass) -> None:
        for number, block in enumerate(context.blocks):
            turns, most = (turns_of(number, len(context.blocks), steps) for steps in (loop.number, context.cap))
            is_full = most == 0 or (turns == most) is True
            block.close(turns, () if is_full else self._shown_to(block, loop, tokens, context), context.metadata.length)

    def _start(self, embeddings: Tensor, initial_state: Tensor | None, context: Pass) -> tuple[LoopState, KeyValues]:
        """The loop's first state, and the keys and values of the prelude."""
        metadata, position = context.metadata, context.position
        key_values: KeyValues = ()
        positions, mask = metadata.new(metadata.positions), metadata.padding.mask
        if hasattr(position, "check_positions"):
            position.check_positions(positions)
        if hasattr(position, "start"):
            embeddings = embeddings + position.start(positions).to(context.dtype)
        if self.entry is not None:
            embeddings = self.entry(embeddings).to(context.dtype)
        tokens = context.lay_out(embeddings, None if mask is None else metadata.new(mask), metadata.padding.lengths)
        if context.recorder.hidden_states:  # Zero at padding, and on the way to the output, so that it has a gradient.
            context.recorder.layers["hidden_states"].append(embeddings := tokens.unpack(tokens.pack(embeddings)))

        running, inputs = running_tokens(tokens, context), embeddings
        if self.prelude:
            signal = context.position_signal
            inputs, key_values = context.prelude(tokens.pack(inputs if signal is None else inputs + signal), running)
            inputs = tokens.unpack(inputs)
        rows = tokens.pack(inputs)
        if initial_state is not None:
            width = initial_state.shape[-1] if self.injection.remembers else inputs.shape[2]
            check_shape("initial_state", initial_state, *inputs.shape[:2], width)
            state = tokens.pack(initial_state.to(inputs))
        elif self.config.state_init == "random" and not self.training:
            state = self.injection.start_at(tokens.pack(positions), rows)
        else:
            state = self.injection.start(rows)
        state, memory = self.injection.resume(state) if self.injection.remembers else (state, {})
        return LoopState(0, running, inputs, state, self.halting.start(rows), memory), key_values

    def _step_states(self, running: Running, context: Pass) -> list[Tensor]:
        """For each step before the last that ran, the output had that been the cap."""
        past, tokens, coda = context.metadata.past, running.tokens, context.coda._replace(caches=(), recorder=None)
        if context.coda.caches and (isinstance(past, Tensor) or past):
            raise UsageError("With a coda, each step's output needs a pass without a filled or static cache.")
        outputs = (tokens.pack(output).to(context.dtype) for output in context.recorder.outputs[:-1])
        return [tokens.unpack(self._read_out(output, running, coda)[0]) for output in outputs]

    def _costs(self, halted: dict[str, Tensor], context: Pass) -> dict[str, Tensor]:
        """The steps of each token, and the mean cost of each row and of each document that is packed into one."""
        steps, metadata = halted["steps"][..., 0], context.metadata
        if "cost" not in halted:
            return {"ponder_steps": steps, "ponder_cost": torch.zeros(steps.shape[0], device=steps.device)}
        costs = halted["cost"][..., 0]
        fields = {"ponder_steps": steps, "ponder_cost": costs.sum(1) / (steps > 0).sum(1).clamp(min=1)}
        if context.has_labels and self.halting.cost_by_token:
            fields["label_cost"] = costs
        elif context.has_labels and metadata.segment_ids is not None and not self.config.is_encoder_decoder:
            fields["label_cost"] = metadata.segment_sums(costs) / metadata.segment_lengths().clamp(min=1)
        return fields
