"""The model as a plain, dense, slow loop over one unpadded row. It shares no code with the package."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F


def sinusoid(positions, width, base=10000):
    channel = torch.arange(width)
    angles = torch.as_tensor(positions)[..., None] / base ** ((channel - channel % 2) / width)
    return torch.where(channel % 2 == 0, angles.sin(), angles.cos())


def bucket(ahead, causal):
    span = 32 if causal else 16
    near, distance = span // 2, abs(ahead)
    if distance >= near:
        distance = min(span - 1, near + int(math.log(distance / near) / math.log(128 / near) * near))
    return distance + (span if ahead > 0 and not causal else 0)


def rotate(x, base):
    """(heads, length, size): channels j and j + size/2 are one complex number, turned by the position."""
    half = x.shape[-1] // 2
    angles = torch.arange(x.shape[1])[:, None] / base ** (torch.arange(half) / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat((turned.real, turned.imag), dim=-1)


class Stack:
    kink = math.inf  # How near a ReLU's input came to zero, where rounding decides its gradient.

    def __init__(self, model, name):
        self.config, self.causal = model.config, name == "decoder"
        prefix = f"{name}.recurrence."
        self.weights = {key.split(prefix)[1]: value for key, value in model.named_parameters() if prefix in key}
        self.cap = getattr(self.config, f"num_{name}_steps")
        self.rule = "none" if self.causal and self.config.halting == "input_length" else self.config.halting
        if self.rule == "confidence":
            self.rule, self.head = ("confidence", model.lm_head.weight) if self.causal else ("none", None)

    def linear(self, name, x):
        biased = self.config.use_bias or name == "halting.unit"
        return x @ self.weights[f"{name}.weight"].T + (self.weights[f"{name}.bias"] if biased else 0)

    def norm(self, name, x, position):
        if position and self.config.norm_position != position:
            return x
        centred = self.config.norm_type == "layer"
        x = x - x.mean(-1, keepdim=True) if centred else x
        x = x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt() * self.weights[f"{name}.weight"]
        return x + self.weights[f"{name}.bias"] if centred and self.config.use_bias else x

    def coordinate(self, step):
        """Step 0 is the prelude."""
        signal = self.injected if self.config.input_injection and step > 1 else 0
        if self.config.position_embedding == "sinusoidal":
            signal = signal + sinusoid(self.positions + self.offset, self.config.hidden_size, self.config.sinusoid_base)
        if step and self.config.step_embedding == "sinusoidal":
            signal = signal + sinusoid(step, self.config.hidden_size, self.config.sinusoid_base)
        elif step and self.config.step_embedding == "learned":
            signal = signal + self.weights["coordinates.steps.weight"][step - 1]
        return signal

    def aligned(self, head, own):
        keys = self.positions if own else self.source_positions
        if not own and head >= math.ceil(self.config.num_attention_heads / 2):
            keys = from_the_end(keys)
        table = self.weights[f"coordinates.position.{'table' if own else 'source_table'}.weight"]
        ahead = keys - self.positions[:, None]
        return 10 * table[ahead.clamp(-3, 3) + 3, head] - (ahead.abs() - 3).relu()

    def attention(self, name, asking, asked, own):
        heads, length = self.config.num_attention_heads, len(asking)
        size = self.config.head_size or self.config.hidden_size // heads
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x).unflatten(1, (-1, size)).transpose(0, 1)
            for part, x in zip("qkv", (asking, asked, asked), strict=True)
        )
        assert (len(q), len(k)) == (heads, self.config.num_key_value_heads or heads)
        k, v = (x[torch.arange(heads) * len(x) // heads] for x in (k, v))
        if own and self.config.position_embedding == "rotary":
            q, k = rotate(q, self.config.sinusoid_base), rotate(k, self.config.sinusoid_base)
        scores = q @ k.transpose(1, 2) / math.sqrt(q.shape[-1])
        if own and self.config.position_embedding == "relative":
            buckets = torch.tensor([[bucket(j - i, self.causal) for j in range(length)] for i in range(length)])
            scores = scores + self.weights["coordinates.relative.table.weight"][buckets].permute(2, 0, 1)
        if own and self.causal:
            scores = scores + torch.full((length, length), -math.inf).triu(1)
        weights = scores.softmax(-1)
        if self.config.position_embedding == "aligned":
            scores = scores + torch.stack([self.aligned(head, own) for head in range(heads)])
            weights = F.pad(scores, (0, 1)).softmax(-1)[..., :-1]
        return self.linear(f"{name}.out_proj", (weights @ v).transpose(0, 1).flatten(1))

    def convolve(self, name, x, running, held):
        if self.config.transition != "sepconv":
            return x
        x = held[name] = torch.where(running, x, held.get(name, x))
        kernel = self.weights[f"{name}.conv.weight"][:, 0, 0]
        taps = kernel.shape[1]
        before = taps - 1 if self.causal else taps // 2
        padded = F.pad(x, (0, 0, before, taps - 1 - before))
        return sum(padded[tap : tap + len(x)] * kernel[:, tap] for tap in range(taps))

    def layer(self, name, x, frozen, running, source, held):
        if self.config.self_attention:
            norm = f"{name}.self_attn_norm"
            shown = self.norm(norm, torch.where(running, x, frozen), "pre")
            x = self.norm(norm, x + self.attention(f"{name}.self_attn", self.norm(norm, x, "pre"), shown, True), "post")
        if source is not None:
            norm = f"{name}.cross_attn_norm"
            update = self.attention(f"{name}.cross_attn", self.norm(norm, x, "pre"), source, False)
            x = self.norm(norm, x + update, "post")
        norm, name = f"{name}.transition_norm", f"{name}.transition"
        read = self.convolve(f"{name}.depthwise1", self.norm(norm, x, "pre"), running, held)
        inner = self.linear(f"{name}.fc1", read)
        if self.config.hidden_act == "relu":
            self.kink = min(self.kink, inner.abs().min().item())
        inner = getattr(F, self.config.hidden_act)(inner)
        if self.config.transition == "gated":
            inner = inner * self.linear(f"{name}.up", read)
        return self.norm(
            norm, x + self.linear(f"{name}.fc2", self.convolve(f"{name}.depthwise2", inner, running, held)), "post"
        )

    def transform_all(self, state, source):
        """The `basic` and `accumulated` rules: the block runs on every token at every step, halted or not."""
        length, threshold = len(state), self.config.halting_threshold
        everyone = running = torch.ones(length, 1, dtype=torch.bool)
        total = steps = remainder = torch.zeros(length, 1)
        output, margin = torch.zeros_like(state), math.inf
        for step in range(1, self.cap + 1):
            state = state + self.coordinate(step)
            p = self.linear("halting.unit", state).sigmoid()
            for number in range(self.config.layers_per_step):
                state = self.layer(f"layers.{number}", state, state, everyone, source, {})
            margin = min([margin, *(total + p - threshold)[running].abs().tolist()])
            halts = running & (total + p > threshold)
            steps, remainder, running = steps + running, remainder + halts * (1 - total), running & ~halts
            weight = running * p + halts * remainder
            output = weight * state + (1 - weight if self.rule == "basic" else 1) * output
            total = total + running * p
        return self.result(output, steps, (steps + remainder).mean(), margin)

    def once(self, name, layers, state):
        for number in range(layers):
            state = self.layer(f"{name}.{number}", state, state, torch.tensor(True), self.source, {})
        return state

    def result(self, output, steps, cost, margin):
        output = self.norm("final_norm", self.once("coda", self.config.num_coda_layers, output), "pre")
        return SimpleNamespace(output=output, steps=steps[:, 0].long(), cost=cost, margin=margin, kink=self.kink)

    def __call__(self, state, positions=None, offset=0, source=None, source_positions=None):
        positions = torch.arange(len(state)) if positions is None else positions
        self.positions, self.offset, self.source, self.source_positions = positions, offset, source, source_positions
        if self.config.position_embedding == "learned":
            state = state + self.weights["coordinates.position.table.weight"][positions]
        if self.config.embedding_size:
            state = self.linear("entry.1", self.norm("entry.0", state, None))
        if self.config.num_prelude_layers:
            state = self.once("prelude", self.config.num_prelude_layers, state + self.coordinate(0))
        self.injected = state
        if self.rule in ("basic", "accumulated"):
            return self.transform_all(state, source)
        length, threshold = len(state), self.config.halting_threshold
        cap = length if self.rule == "input_length" else self.cap
        running = torch.ones(length, 1, dtype=torch.bool)
        total = steps = remainder = torch.zeros(length, 1)
        output = frozen = torch.zeros_like(state)
        held, margin = {}, math.inf
        for step in range(1, cap + 1):
            x = state + self.coordinate(step)
            for number in range(self.config.layers_per_step):
                x = self.layer(f"layers.{number}", x, frozen, running, source, held)
            state, steps = torch.where(running, x, state), steps + running
            if self.rule == "confidence":
                top = (self.norm("final_norm", state, "pre") @ self.head.T).softmax(-1).amax(-1, keepdim=True)
                margin = min([margin, *(top - threshold)[running].abs().tolist()])
                total = torch.where(top > threshold, total + 1, 0)
                halts = running & (total >= self.config.halting_patience) & (step < cap)
                frozen = torch.where(halts, state + self.coordinate(min(step + 1, cap)), frozen)
                running = running & ~halts
            if self.rule != "act":
                output = state
                continue
            p = self.linear("halting.unit", F.layer_norm(state, state.shape[-1:])).sigmoid()
            halts = running & ((total + p > threshold) | (step == cap))
            if step < cap:
                margin = min([margin, *(total + p - threshold)[running].abs().tolist()])
                frozen = torch.where(halts, state + self.coordinate(step + 1), frozen)
            remainder = torch.where(halts, 1 - total, remainder)
            output = output + torch.where(halts, 1 - total, p) * running * state
            total, running = total + p, running & ~halts
        return self.result(output, steps, (steps + remainder).mean() if self.rule == "act" else torch.zeros(()), margin)


def restarted(source, separator):
    """Positions that count from the latest separator."""
    positions, start = [], 0
    for place, token in enumerate(source.tolist()):
        positions.append(place - start)
        if token == separator:
            start = place + 1
    return torch.tensor(positions)


def from_the_end(positions):
    """How many tokens follow each one before the positions restart."""
    counts = [0] * len(positions)
    for place in reversed(range(len(positions) - 1)):
        counts[place] = counts[place + 1] + 1 if positions[place + 1] else 0
    return torch.tensor(counts)


def run(model, source, target, offset=0):
    """A language model on one row of ids. `source` is None for the decoder alone; `target` is the decoder's input."""
    config = model.config
    scale = math.sqrt(config.embedding_size or config.hidden_size) if config.scale_embedding else 1
    table = model.get_input_embeddings().weight * scale
    kind = next((weight[0] for name, weight in model.named_parameters() if "embed_types" in name), 0)
    encoder = positions = None
    if source is not None:
        positions = restarted(source, config.position_restart_token_id)
        encoder = Stack(model, "encoder")(table[source] + kind, positions, offset)
    embedded = table[target] + (0 if encoder else kind)
    decoder = Stack(model, "decoder")(
        embedded, torch.arange(len(target)), offset, encoder and encoder.output, positions
    )
    stacks = [stack for stack in (encoder, decoder) if stack]
    return SimpleNamespace(
        logits=decoder.output @ model.lm_head.weight.T,
        steps=[stack.steps for stack in stacks],
        cost=sum(stack.cost for stack in stacks),
        margin=min(stack.margin for stack in stacks),
        kink=min(stack.kink for stack in stacks),
    )
