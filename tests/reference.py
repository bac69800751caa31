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


def rotate(x, base, scaling):
    """(heads, length, size): channels j and j + size/2 are one complex number, turned by the position."""
    half = x.shape[-1] // 2
    speeds = base ** -(torch.arange(half) / half)
    if scaling:  # Llama 3's
        turns = speeds * scaling["original_max_position_embeddings"] / (2 * math.pi)
        kept = (
            (turns - scaling["low_freq_factor"]) / (scaling["high_freq_factor"] - scaling["low_freq_factor"])
        ).clamp(0, 1)
        speeds = speeds * (kept + (1 - kept) / scaling["factor"])
    angles = torch.arange(x.shape[1])[:, None] * speeds
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat((turned.real, turned.imag), dim=-1)


class Stack:
    kink = math.inf  # How near a ReLU's input came to zero, where rounding decides its gradient.
    margin = math.inf  # How near a token came to the threshold.
    step = 0

    def __init__(self, model, name):
        self.config, self.causal = model.config, name == "decoder"
        prefix = f"{name}.recurrence."
        self.weights = {key.split(prefix)[1]: value for key, value in model.named_parameters() if prefix in key}
        self.cap, self.rule = getattr(self.config, f"num_{name}_steps"), self.config.halting
        if self.rule in (("input_length",) if self.causal else ("confidence", "stable", "kl", "gate")):
            self.rule = "none"
        self.head = model.lm_head.weight if self.rule in ("confidence", "stable", "kl") else None
        self.measures = []  # All that was compared with the threshold.

    def linear(self, name, x):
        biased = self.config.use_bias or name == "halting.unit"
        biased = biased or (self.config.qk_bias and name.endswith(("q_proj", "k_proj")))
        return x @ self.weights[f"{name}.weight"].T + (self.weights[f"{name}.bias"] if biased else 0)

    def norm(self, name, x):
        centred = self.config.norm_type == "layer"
        x = x - x.mean(-1, keepdim=True) if centred else x
        x = x / (x.square().mean(-1, keepdim=True) + self.config.norm_eps).sqrt() * self.weights[f"{name}.weight"]
        return x + self.weights[f"{name}.bias"] if centred and self.config.use_bias else x

    def read(self, name, x):
        """What a sublayer reads."""
        return self.norm(f"{name}_norm", x) if self.config.norm_position in ("pre", "sandwich", "pre_post") else x

    def add(self, name, x, update):
        match self.config.norm_position:
            case "pre":
                return x + update
            case "post":
                return self.norm(f"{name}_norm", x + update)
            case "output":
                return x + self.norm(f"{name}_norm", update)
            case "sandwich":
                return x + self.norm(f"{name}_post_norm", update)
            case "pre_post":
                return self.norm(f"{name}_post_norm", x + update)

    def coordinate(self, step):
        """Step 0 is the prelude."""
        signal = 0
        if self.config.position_embedding == "sinusoidal":
            signal = sinusoid(self.positions + self.offset, self.config.hidden_size, self.config.sinusoid_base)
        if step and self.config.step_embedding == "sinusoidal":
            signal = signal + sinusoid(step, self.config.hidden_size, self.config.sinusoid_base)
        elif step and self.config.step_embedding == "learned":
            signal = signal + self.weights["coordinates.steps.weight"][step - 1]
        return signal

    def step_input(self, state, step):
        if self.config.input_injection == "concat":
            state = self.linear("injection.adapter", torch.cat((state, self.inputs), dim=1))
        elif self.config.input_injection and (step > 1 or not self.starts_from_input):
            state = state + self.inputs
        return state + self.coordinate(step)

    def aligned(self, head, own):
        keys = self.positions if own else self.source_positions
        if not own and head >= math.ceil(self.config.num_attention_heads / 2):
            keys = from_the_end(keys)
        table = self.weights[f"coordinates.position.{'table' if own else 'source_table'}.weight"]
        ahead = keys - self.positions[:, None]
        return 10 * table[ahead.clamp(-3, 3) + 3, head] - (ahead.abs() - 3).relu()

    def grid(self):
        """Bit a of a table's row says whether two cells agree on axis a."""
        cells = torch.stack(torch.unravel_index(self.positions, self.config.grid_shape), dim=1)
        rows = ((cells[:, None] == cells) * 2 ** torch.arange(cells.shape[1])).sum(-1)
        return 10 * self.weights["coordinates.position.table.weight"][rows].permute(2, 0, 1)

    def neighbours(self):
        table, columns = self.weights["coordinates.position.table.weight"], self.config.grid_shape[1]
        cells = [divmod(position, columns) for position in self.positions.tolist()]
        ways = {(down, across): 10 * table[3 * down + across + 4] for down in (-1, 0, 1) for across in (-1, 0, 1)}
        hidden = torch.full(table.shape[1:], -math.inf)
        rows = [torch.stack([ways.get((r - row, c - column), hidden) for r, c in cells]) for row, column in cells]
        return torch.stack(rows).permute(2, 0, 1)

    def project(self, name, part, x):
        """(length, heads * size)"""
        x = self.linear(f"{name}.{part}_proj", x)
        if part == "v" or not self.config.qk_norm:
            return x
        size = self.config.attention_head_size if self.config.qk_norm == "head" else x.shape[1]
        return torch.cat([self.norm(f"{name}.{part}_norm", piece) for piece in x.split(size, dim=1)], dim=1)

    def keys_and_values(self, name, x):
        return torch.cat([self.project(name, part, x) for part in "kv"], dim=1)

    def attention(self, name, asking, keys_and_values, own):
        heads, length = self.config.num_attention_heads, len(asking)
        size = self.config.head_size or self.config.hidden_size // heads
        projected = self.project(name, "q", asking), *keys_and_values.chunk(2, dim=1)
        q, k, v = (x.unflatten(1, (-1, size)).transpose(0, 1) for x in projected)
        assert (len(q), len(k)) == (heads, self.config.num_key_value_heads or heads)
        k, v = (x[torch.arange(heads) * len(x) // heads] for x in (k, v))
        if own and self.config.position_embedding == "rotary":
            q, k = (rotate(x, self.config.sinusoid_base, self.config.rotary_scaling) for x in (q, k))
        scores = q @ k.transpose(1, 2) / math.sqrt(q.shape[-1])
        if own and self.config.position_embedding == "relative":
            buckets = torch.tensor([[bucket(j - i, self.causal) for j in range(length)] for i in range(length)])
            scores = scores + self.weights["coordinates.relative.table.weight"][buckets].permute(2, 0, 1)
        if own and self.config.position_embedding == "grid":
            scores = scores + self.grid()
        if own and self.config.position_embedding == "neighbours":
            scores = scores + self.neighbours()
        if own and self.causal:
            scores = scores + torch.full((length, length), -math.inf).triu(1)
        weights = scores.softmax(-1)
        if self.config.position_embedding == "aligned":
            scores = scores + torch.stack([self.aligned(head, own) for head in range(heads)])
        if self.config.position_embedding in ("aligned", "neighbours"):
            weights = F.pad(scores, (0, 1)).softmax(-1)[..., :-1]
        return self.linear(f"{name}.out_proj", (weights @ v).transpose(0, 1).flatten(1))

    def show(self, name, x, running, held):
        """What the other tokens see: a halted token's last."""
        if name.startswith("layers."):  # Blocks that take turns share what is held, layer by layer.
            _, number, rest = name.split(".", 2)
            name = f"layers.{int(number) % self.config.layers_per_step}.{rest}"
        held[name] = torch.where(running, x, held.get(name, x))
        return held[name]

    def convolve(self, name, x, running, held):
        if self.config.transition != "sepconv":
            return x
        x, kernel = self.show(name, x, running, held), self.weights[f"{name}.conv.weight"][:, 0, 0]
        taps = kernel.shape[1]
        before = taps - 1 if self.causal else taps // 2
        padded = F.pad(x, (0, 0, before, taps - 1 - before))
        return sum(padded[tap : tap + len(x)] * kernel[:, tap] for tap in range(taps))

    def layer(self, layer, x, running, held):
        if self.config.self_attention:
            read = self.read(name := f"{layer}.self_attn", x)
            shown = self.show(name, self.keys_and_values(name, read), running, held)
            x = self.add(name, x, self.attention(name, read, shown, True))
        if self.source is not None:
            read = self.read(name := f"{layer}.cross_attn", x)
            x = self.add(name, x, self.attention(name, read, self.keys_and_values(name, self.source), False))
        read = self.convolve(
            f"{layer}.transition.depthwise1", self.read(name := f"{layer}.transition", x), running, held
        )
        inner = self.linear(f"{name}.fc1", read)
        if self.config.hidden_act == "relu":
            self.kink = min(self.kink, inner.abs().min().item())
        inner = getattr(F, self.config.hidden_act)(inner)
        if self.config.transition == "gated":
            inner = inner * self.linear(f"{name}.up", read)
        return self.add(name, x, self.linear(f"{name}.fc2", self.convolve(f"{name}.depthwise2", inner, running, held)))

    def layers(self, name, count, x, running=None, held=None, first=0):
        running, held = (torch.tensor(True), {}) if running is None else (running, held)
        for number in range(first, first + count):
            x = self.layer(f"{name}.{number}", x, running, held)
        return x

    def first_layer(self, step):
        return (step - 1) % self.config.num_blocks * self.config.layers_per_step

    def block(self, x, step, running=None, held=None):
        x = self.layers("layers", self.config.layers_per_step, x, running, held, self.first_layer(step))
        return self.norm("final_norm", x) if self.config.norm_between_steps else x

    def finish(self, x, running=None, held=None):
        """The coda and the closing norm."""
        config = self.config
        x = self.norm("final_norm", x) if config.norm_before_coda else x
        x = self.layers("coda", config.num_coda_layers, x, running, held)
        if config.norm_between_steps:
            return self.norm("final_norm", x) if config.num_coda_layers else x
        return x if config.norm_position == "post" and not config.norm_before_coda else self.norm("final_norm", x)

    def passes(self, measure, running):
        """Whether it is above the threshold."""
        self.measures += measure[running].tolist()
        self.margin = min([self.margin, *(measure - self.config.halting_threshold)[running].abs().tolist()])
        return measure > self.config.halting_threshold

    def truncates(self, step):
        return self.config.backprop_steps and step == self.cap - self.config.backprop_steps

    def transform_all(self, state):
        """The `basic` and `accumulated` rules: the block runs on every token at every step, halted or not."""
        running = torch.ones(len(state), 1, dtype=torch.bool)
        total = steps = remainder = torch.zeros(len(state), 1)
        output = torch.zeros_like(state)
        for step in range(1, self.cap + 1):
            x = self.step_input(state, step)
            p, state = self.linear("halting.unit", x).sigmoid(), self.block(x, step)
            halts = running & self.passes(total + p, running)
            steps, remainder, running = steps + running, remainder + halts * (1 - total), running & ~halts
            weight = running * p + halts * remainder
            output = weight * state + (1 - weight if self.rule == "basic" else 1) * output
            total = total + running * p
            if self.truncates(step):
                state, output, total, remainder = state.detach(), output.detach(), total.detach(), remainder.detach()
        return self.result(state, output, steps, (steps + remainder).mean())

    def result(self, state, output, steps, cost):
        self.step = 0
        found = {"state": state, "output": self.finish(output), "steps": steps[:, 0].long(), "cost": cost}
        return SimpleNamespace(**found, margin=self.margin, kink=self.kink, measures=self.measures)

    def __call__(self, state, positions=None, offset=0, source=None, source_positions=None, initial_state=None):
        positions = torch.arange(len(state)) if positions is None else positions
        self.positions, self.offset, self.source, self.source_positions = positions, offset, source, source_positions
        if self.config.position_embedding == "learned":
            state = state + self.weights["coordinates.position.table.weight"][positions]
        if self.config.embedding_size:
            state = self.linear("entry.1", self.norm("entry.0", state))
        elif self.config.embedding_norm:
            state = self.norm("entry.0", state)
        if self.config.num_prelude_layers:
            state = self.layers("prelude", self.config.num_prelude_layers, state + self.coordinate(0))
        self.inputs, self.starts_from_input = state, initial_state is None and self.config.state_init == "input"
        if not self.starts_from_input:
            state = torch.zeros_like(state) if initial_state is None else initial_state
        return self.transform_all(state) if self.rule in ("basic", "accumulated") else self.loop(state)

    def show_halted(self, following, halted, step, held):
        """The block of this step makes keys and values from what the tokens' next step would have read."""
        for number in range(self.config.layers_per_step):
            name, place = f"layers.{self.first_layer(step) + number}.self_attn", f"layers.{number}.self_attn"
            held[place] = torch.where(halted, self.keys_and_values(name, self.read(name, following)), held[place])

    def loop(self, state):
        cap = len(state) if self.rule == "input_length" else self.cap
        running = torch.ones(len(state), 1, dtype=torch.bool)
        total = steps = remainder = torch.zeros(len(state), 1)
        output, held, distribution, following = torch.zeros_like(state), {}, None, torch.zeros_like(state)
        for step in range(1, cap + 1):
            self.step, previous = step, state
            if (
                self.config.num_blocks > 1 < step
                and self.config.halted_keys == "projected"
                and self.config.self_attention
            ):
                self.show_halted(following, ~running, step, held)
            state = torch.where(running, self.block(self.step_input(state, step), step, running, held), state)
            steps, halts, weight = steps + running, running & (step == cap), None
            if self.head is not None:
                earlier, distribution = distribution, (self.finish(state, running, held) @ self.head.T).softmax(-1)
            if self.rule == "act":
                p = self.linear("halting.unit", F.layer_norm(state, state.shape[-1:])).sigmoid()
                halts = halts if step == cap else running & self.passes(total + p, running)
                remainder = torch.where(halts, 1 - total, remainder)
                weight, total = torch.where(halts, 1 - total, p), total + p
            elif step == cap:
                pass
            elif self.rule in ("confidence", "stable"):
                if self.rule == "stable" and step > 1:
                    total = total * (earlier.argmax(1) == distribution.argmax(1))[:, None]
                total = torch.where(self.passes(distribution.amax(-1, keepdim=True), running), total + 1, 0)
                halts = running & (total >= self.config.halting_patience)
            elif self.rule == "gate":
                total = total + (1 - total) * self.linear("halting.unit", state).sigmoid()
                halts = running & self.passes(total, running)
            elif self.rule == "converged" and step > 1:
                halts = running & self.passes(
                    1 - ((state - previous).norm(dim=1) / state.norm(dim=1))[:, None], running
                )
            elif self.rule == "kl" and step > 1:
                halts = running & self.passes(1 - (earlier * (earlier / distribution).log()).sum(1)[:, None], running)
            output = torch.where(running, state if weight is None else output + weight * state, output)
            running = running & ~halts
            if step < cap and self.config.halted_keys == "projected" and self.config.self_attention:
                following = torch.where(halts, self.step_input(state, step + 1), following)
                if self.config.num_blocks == 1:
                    self.show_halted(following, halts, step + 1, held)
            if self.truncates(step):
                state, output, total, remainder = state.detach(), output.detach(), total.detach(), remainder.detach()
                held, following = {name: value.detach() for name, value in held.items()}, following.detach()
        return self.result(state, output, steps, (steps + remainder).mean() if self.rule == "act" else torch.zeros(()))


class DecodingWithSlots(Stack):
    """`cache_steps`, a token at a time: of each earlier token, a step sees what that last wrote to the step's slot."""

    def __init__(self, model, written):
        super().__init__(model, "decoder")
        self.written, self.newest = written, {}

    def show(self, name, x, running, held):
        x = super().show(name, x, running, held)
        turn = (self.step - 1) // (self.config.num_blocks if name.startswith("layers.") else 1)
        slot = name, self.step and turn % self.config.cache_steps + 1
        self.newest[slot] = x[-1]
        return torch.stack([*(token[slot] for token in self.written), x[-1]])


def decode_with_slots(model, ids):
    """The logits and steps of a decoder alone."""
    written, logits, steps = [], [], []
    for end in range(1, len(ids) + 1):
        stack = DecodingWithSlots(model, written)
        result = stack(model.get_input_embeddings()(ids[:end]))
        written.append(stack.newest)
        logits.append(result.output[-1] @ model.lm_head.weight.T)
        steps.append(result.steps[-1])
    return torch.stack(logits), torch.stack(steps)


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


def run(model, source, target, offset=0, initial_state=None):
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
        embedded, torch.arange(len(target)), offset, encoder and encoder.output, positions, initial_state
    )
    stacks = [stack for stack in (encoder, decoder) if stack]
    return SimpleNamespace(
        logits=decoder.output @ model.lm_head.weight.T,
        final_state=decoder.state,
        measures=[measure for stack in stacks for measure in stack.measures],
        steps=[stack.steps for stack in stacks],
        cost=sum(stack.cost for stack in stacks),
        margin=min(stack.margin for stack in stacks),
        kink=min(stack.kink for stack in stacks),
    )
