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

    def linear(self, name, x):
        biased = self.config.use_bias or name == "halting.unit"
        return x @ self.weights[f"{name}.weight"].T + (self.weights[f"{name}.bias"] if biased else 0)

    def norm(self, name, x, position):
        if self.config.norm_position != position:
            return x
        centred = self.config.norm_type == "layer"
        x = x - x.mean(-1, keepdim=True) if centred else x
        x = x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt() * self.weights[f"{name}.weight"]
        return x + self.weights[f"{name}.bias"] if centred and self.config.use_bias else x

    def coordinate(self, length, step, offset):
        signal = torch.zeros(length, self.config.hidden_size)
        if self.config.position_embedding == "sinusoidal":
            signal = signal + sinusoid(
                torch.arange(length) + offset, self.config.hidden_size, self.config.sinusoid_base
            )
        if self.config.step_embedding == "sinusoidal":
            signal = signal + sinusoid(step, self.config.hidden_size, self.config.sinusoid_base)
        elif self.config.step_embedding == "learned":
            signal = signal + self.weights["coordinates.steps.weight"][step - 1]
        return signal

    def attention(self, name, asking, asked, own):
        heads, length = self.config.num_attention_heads, len(asking)
        q, k, v = (
            self.linear(f"{name}.{part}_proj", x).unflatten(1, (heads, -1)).transpose(0, 1)
            for part, x in zip("qkv", (asking, asked, asked), strict=True)
        )
        assert q.shape[-1] == (self.config.head_size or self.config.hidden_size // heads)
        if own and self.config.position_embedding == "rotary":
            q, k = rotate(q, self.config.sinusoid_base), rotate(k, self.config.sinusoid_base)
        scores = q @ k.transpose(1, 2) / math.sqrt(q.shape[-1])
        if own and self.config.position_embedding == "relative":
            buckets = torch.tensor([[bucket(j - i, self.causal) for j in range(length)] for i in range(length)])
            scores = scores + self.weights["coordinates.relative.table.weight"][buckets].permute(2, 0, 1)
        if own and self.causal:
            scores = scores + torch.full((length, length), -math.inf).triu(1)
        return self.linear(f"{name}.out_proj", (scores.softmax(-1) @ v).transpose(0, 1).flatten(1))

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

    def transform_all(self, state, source, offset):
        """The `basic` and `accumulated` rules: the block runs on every token at every step, halted or not."""
        length, threshold = len(state), self.config.halting_threshold
        everyone = running = torch.ones(length, 1, dtype=torch.bool)
        total = steps = remainder = torch.zeros(length, 1)
        output, margin = torch.zeros_like(state), math.inf
        for step in range(1, self.cap + 1):
            state = state + self.coordinate(length, step, offset)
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

    def result(self, output, steps, cost, margin):
        output = self.norm("final_norm", output, "pre")
        return SimpleNamespace(output=output, steps=steps[:, 0].long(), cost=cost, margin=margin, kink=self.kink)

    def __call__(self, state, source=None, offset=0):
        if self.rule in ("basic", "accumulated"):
            return self.transform_all(state, source, offset)
        length, threshold = len(state), self.config.halting_threshold
        cap = length if self.rule == "input_length" else self.cap
        running = torch.ones(length, 1, dtype=torch.bool)
        total = steps = remainder = torch.zeros(length, 1)
        output = frozen = torch.zeros_like(state)
        held, margin = {}, math.inf
        for step in range(1, cap + 1):
            x = state + self.coordinate(length, step, offset)
            for number in range(self.config.layers_per_step):
                x = self.layer(f"layers.{number}", x, frozen, running, source, held)
            state, steps = torch.where(running, x, state), steps + running
            if self.rule != "act":
                output = state
                continue
            p = self.linear("halting.unit", F.layer_norm(state, state.shape[-1:])).sigmoid()
            halts = running & ((total + p > threshold) | (step == cap))
            if step < cap:
                margin = min([margin, *(total + p - threshold)[running].abs().tolist()])
                frozen = torch.where(halts, state + self.coordinate(length, step + 1, offset), frozen)
            remainder = torch.where(halts, 1 - total, remainder)
            output = output + torch.where(halts, 1 - total, p) * running * state
            total, running = total + p, running & ~halts
        return self.result(output, steps, (steps + remainder).mean() if self.rule == "act" else torch.zeros(()), margin)


def restarts(source, separator):
    """How far each token's position is moved back, so that it counts from the latest separator before it."""
    moves, start = [], 0
    for place, token in enumerate(source.tolist()):
        moves.append(-start)
        if token == separator:
            start = place + 1
    return torch.tensor(moves)


def run(model, source, target, offset=0):
    """A language model on one row of ids. `source` is None for the decoder alone; `target` is the decoder's input."""
    table = model.get_input_embeddings().weight * math.sqrt(model.config.hidden_size)
    encoder = None
    if source is not None:
        moves = restarts(source, model.config.position_restart_token_id)
        encoder = Stack(model, "encoder")(table[source], offset=offset + moves)
    decoder = Stack(model, "decoder")(table[target], encoder and encoder.output, offset)
    stacks = [stack for stack in (encoder, decoder) if stack]
    return SimpleNamespace(
        logits=decoder.output @ model.lm_head.weight.T,
        steps=[stack.steps for stack in stacks],
        cost=sum(stack.cost for stack in stacks),
        margin=min(stack.margin for stack in stacks),
        kink=min(stack.kink for stack in stacks),
    )
