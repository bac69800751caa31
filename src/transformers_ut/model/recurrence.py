"""The recurrent loop, which encoder and decoder share."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache

from ..configuration_universal_transformer import UniversalTransformerConfig
from .block import Block
from .cache import LayerCache, layer_caches
from .call import Call
from .coordinates import Coordinates, Signals
from .layer import Layer, new_norm
from .parts.halting import Step, Verdict, check_verdict
from .parts.registry import is_built_in
from .places import Places
from .ponder import Halted, Running, gather
from .scene import Scene, Source
from .tokens import Tokens, lay_out
from .trace import Trace


class Recurrence(nn.Module):
    """Runs one block again and again, on the tokens that have not halted.

    This is the unit to shard or place on a device. Ranks halt at different steps, so they would gather a sharded
    layer a different number of times and hang.
    """

    def __init__(self, config: UniversalTransformerConfig, steps: int, causal: bool) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.is_last = causal or not config.is_encoder_decoder
        self.coordinates = Coordinates(config, steps, causal)
        self.entry = None
        if (size := config.embedding_size) is not None:
            self.entry = nn.Sequential(new_norm(config, size), nn.Linear(size, config.hidden_size, config.use_bias))
        self.prelude = nn.ModuleList(Layer(config, causal) for _ in range(config.num_prelude_layers))
        self.layers = nn.ModuleList(Layer(config, causal) for _ in range(config.layers_per_step))
        self.coda = nn.ModuleList(Layer(config, causal) for _ in range(config.num_coda_layers))
        self.halting = config.part("halting")(config)
        self.final_norm = new_norm(config) if config.norm_position == "pre" else nn.Identity()

    def loop(self, running: Running, block: Block, signals: Signals, cap: int, judge: Any) -> tuple[list[Halted], int]:
        """The paper's algorithm. Returns the tokens in the order they halted, and the last step that ran."""
        results = []
        for step in range(1, cap + 1):
            before = signals.add(running.state, running.tokens, step)
            state = block(before, running.tokens, step)
            verdict = judge(running, step, before, state)  # asks the halting rule
            halted, rest = running.advance(state, verdict, step, last=step == cap)
            if halted is not None:
                results.append(halted)
                # Tokens that still run, or that come later through the cache, go on attending to the halted ones.
                if step < cap and (rest is not None or block.caches):
                    block.freeze(signals.add(halted.state, halted.tokens, step + 1), halted.tokens)
            if rest is None:
                break
            running = rest
        return results, step

    def forward(
        self,
        embeddings: Tensor,
        places: Places,
        cap: int,
        call: Call,
        offset: Tensor | None = None,
        source: Source | None = None,
        cache: Cache | None = None,
    ) -> dict[str, Any]:
        position, positions = self.coordinates.positions, places.new(places.positions)
        if hasattr(position, "start"):
            embeddings = embeddings + position.start(positions).to(embeddings.dtype)
        if self.entry is not None:
            embeddings = self.entry(embeddings).to(embeddings.dtype)
        tokens = lay_out(embeddings, places.real, places.padding.lengths)
        if call.hidden_states:  # Zero at padding, and on the way to the output, for those who ask for its gradient.
            embeddings = tokens.unpack(tokens.pack(embeddings))
        state = tokens.pack(embeddings)
        signals = Signals(self.coordinates, positions if offset is None else positions + offset, cap, state)
        scene = Scene(self.config, position, places, source, self.causal, call.attentions)
        trace = Trace(call, scene, embeddings)
        first, looped, final = layer_caches(cache, len(self.prelude), len(self.layers))

        if self.prelude:
            state = _once(self.prelude, first, signals.add(state, tokens, 0), tokens, trace)
        if self.config.input_injection:
            signals.inject(tokens.unpack(state))
        block = Block(list(self.layers), looped, scene, trace)
        judge = _Judge(self, call, cap, trace, cached=cache is not None)
        halted, step = self.loop(Running(tokens, state, self.halting.start(state)), block, signals, cap, judge)
        block.close(step)
        trace.skip((cap - step) * len(self.layers))

        def finish(output: Tensor, caches: Sequence[LayerCache], trace: Trace) -> Tensor:
            state = tokens.pack(output).to(embeddings.dtype)
            return tokens.unpack(self.final_norm(_once(self.coda, caches, state, tokens, trace)))

        output, steps, costs = gather(tokens, halted)
        output = finish(output, final, trace)
        step_states = None
        if trace.outputs:
            if self.coda and cache is not None and (isinstance(places.past, Tensor) or places.past):
                raise ValueError("With a coda, each step's output needs a pass without a filled or static cache.")
            unseen = Trace(Call(), Scene(self.config, position, places, source, self.causal, False), embeddings)
            step_states = (*(finish(early, (), unseen) for early in trace.outputs[:-1]), *[output] * (cap - step + 1))
        cost = _row_costs(costs, steps)
        fields = {"last_hidden_state": output, "ponder_steps": steps, "ponder_cost": cost, "step_states": step_states}
        if self.training and source is not None:
            fields["token_costs"] = costs
        packed = places.documents is not None and not self.config.is_encoder_decoder
        if packed and costs is not None and (self.training or call.scored):
            fields["document_excess"] = places.document_means(costs) - cost[:, None]
        return {**fields, **trace.fields(cap)}


def _row_costs(costs: Tensor | None, steps: Tensor) -> Tensor:
    """Each row's mean over its tokens."""
    if costs is None:
        return torch.zeros(steps.shape[0], device=steps.device)
    return costs.sum(1) / (steps > 0).sum(1).clamp(min=1)


def _once(layers: Any, caches: Sequence[LayerCache], state: Tensor, tokens: Tokens, trace: Trace) -> Tensor:
    """Untied layers, before or after the loop."""
    if not layers:
        return state
    block = Block(list(layers), caches, trace.scene, trace)
    state = block(state, tokens, 1)
    block.close(1)
    return state


class _Judge:
    """Asks the halting rule about each step, and notes in the trace what a caller wants to see of that."""

    def __init__(self, recurrence: Recurrence, call: Call, cap: int, trace: Trace, cached: bool) -> None:
        self.rule, self.trace, self.is_last = recurrence.halting, trace, recurrence.is_last
        self.foreign = not is_built_in(type(self.rule))
        self.every_step = call.steps or (call.scored and recurrence.config.loss_at_every_step)
        threshold = recurrence.config.halting_threshold if call.threshold is None else call.threshold
        head = call.head if self.is_last else None
        through_norm = None if head is None else lambda state, tokens: head(recurrence.final_norm(state), tokens)
        known: dict[str, Any] = {
            "cap": cap,
            "extra": call.extra_steps,
            "threshold": threshold,
            "causal": recurrence.causal,
            "cached": cached,
        }
        self.step = partial(Step, head=through_norm, places=trace.scene.places, **known)

    def __call__(self, running: Running, number: int, before: Tensor, state: Tensor) -> Verdict:
        step = self.step(number=number, before=before, state=state, tokens=running.tokens)
        verdict = self.rule(step, running.memory)
        if self.foreign:
            check_verdict(verdict, self.rule, state.shape[0])
        self.trace.judged(verdict, state, running.tokens)
        if self.is_last and (self.every_step or verdict.loss_weight is not None):
            as_cap = verdict if step.last else self.rule(step._replace(cap=number), running.memory)
            self.trace.capped(running.blend(state, as_cap), running.tokens)
        return verdict
