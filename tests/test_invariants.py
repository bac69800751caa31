"""The six invariants, on combinations of the options, and on drawn shapes and further settings."""

import itertools
import random
import tempfile

import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from tests import reference, tiny
from tests.tiny import close
from transformers_ut import UniversalTransformerForCausalLM, UniversalTransformerForSeq2SeqLM

GRID = {
    "halting": ["act", "none", "input_length"],
    "transition": ["ffn", "sepconv"],
    "self_attention": [True, False],
    "norm_position": ["pre", "post"],
    "position_embedding": ["sinusoidal", "relative", "rotary"],
    "step_embedding": ["sinusoidal", "learned", "none"],
    "layers_per_step": [1, 2],
}
OPTIONS = GRID | {
    "halting": [*GRID["halting"], "basic", "accumulated"],
    "transition": [*GRID["transition"], "gated"],
    "norm_type": ["layer", "rms"],
    "use_bias": [True, False],
    "head_size": [None, 6],
    "norm_eps": [1e-5, 0.1],
    "sinusoid_base": [10000, 50],
}


def triples(options):
    return itertools.combinations(options.items(), 3)


def combinations():
    """The whole grid, then as many more as it takes for any three values of all the options to meet."""
    defaults = {name: values[0] for name, values in OPTIONS.items()}
    chosen = [defaults | dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    # Without self-attention, rotary and relative positions are one and the same model.
    chosen = [options for options in chosen if options["self_attention"] or options["position_embedding"] != "rotary"]
    met, rng = {triple for options in chosen for triple in triples(options)}, random.Random(0)
    for names in itertools.combinations(OPTIONS, 3):
        for values in itertools.product(*(OPTIONS[name] for name in names)):
            if (triple := tuple(zip(names, values, strict=True))) not in met:
                drawn = [{name: rng.choice(OPTIONS[name]) for name in OPTIONS} | dict(triple) for _ in range(20)]
                chosen.append(max(drawn, key=lambda options: len(set(triples(options)) - met)))
                met.update(triples(chosen[-1]))
    return chosen


COMBINATIONS = combinations()


class Case:
    """A model and ragged rows. Without sources it is the decoder alone."""

    def __init__(self, options, sources, targets, seed):
        head = UniversalTransformerForSeq2SeqLM if sources else UniversalTransformerForCausalLM
        self.model = tiny.model(head, **options)
        self.sources = tiny.rows(*sources, seed=seed) if sources else None
        self.targets = tiny.rows(*targets, seed=seed + 1)
        self.act = self.model.config.learns_to_halt
        self.usable = any(self.try_weights(seed + attempt) for attempt in range(40))

    def try_weights(self, seed):
        """Whether tokens halt at three steps or more in each stack, and rounding decides no halt and no ReLU."""
        tiny.scramble(self.model, seed)
        self.expected = [
            reference.run(self.model, self.sources and self.sources[row], target)
            for row, target in enumerate(self.targets)
        ]
        stacks = zip(*(row.steps for row in self.expected), strict=True)
        varied = all(len(torch.cat(steps).unique()) >= 3 for steps in stacks)
        smooth = min(row.kink for row in self.expected) > 1e-5
        return smooth and (not self.act or (varied and min(row.margin for row in self.expected) > 1e-4))

    def forward(self, ids, mask, source_side="right", rows=slice(None), **kwargs):
        """The output, and the ponder steps of the real encoder tokens and of all decoder places."""
        if not self.sources:
            output = self.model(ids, mask, **kwargs)
            return output, None, output.ponder_steps
        source, source_mask = tiny.pad(self.sources[rows], value=5, side=source_side)
        output = self.model(source, source_mask, ids, mask, **kwargs)
        assert not output.encoder_ponder_steps[source_mask == 0].any()
        return output, output.encoder_ponder_steps[source_mask == 1], output.decoder_ponder_steps


@torch.no_grad()
def cache_is_exact(case):
    ids, mask = tiny.pad(case.targets, side="left")
    whole, _, steps = case.forward(ids, mask, use_cache=False)
    cache, length = None, ids.shape[1]
    # A prompt, a chunk on top of a filled cache, then single tokens.
    for start, end in itertools.pairwise([0, 2, *range(4, length + 1)]):
        part, _, part_steps = case.forward(ids[:, start:end], mask[:, :end], cache=cache, use_cache=True)
        cache = part.cache
        close(part.logits, whole.logits[:, start:end])
        assert torch.equal(part_steps, steps[:, start:end])


@torch.no_grad()
def rows_are_independent(case):
    alone = [case.forward(row[None], None, rows=slice(n, n + 1)) for n, row in enumerate(case.targets)]
    for side in ("left", "right"):
        ids, mask = tiny.pad(case.targets, value=7, side=side)
        together, encoder_steps, steps = case.forward(ids, mask, side)
        close(together.logits[mask == 1], torch.cat([row[0].logits[0] for row in alone]))
        assert torch.equal(steps[mask == 1], torch.cat([row[2][0] for row in alone]))
        assert not steps[mask == 0].any()
        assert not case.sources or torch.equal(encoder_steps, torch.cat([row[1] for row in alone]))


@torch.no_grad()
def future_is_hidden(case):
    ids, mask = tiny.pad(case.targets)
    before, _, steps = case.forward(ids, mask)
    for cut in (1, ids.shape[1] - 1):
        changed = torch.cat((ids[:, :cut], (ids[:, cut:] + 1) % tiny.VOCABULARY), dim=1)
        after, _, steps_after = case.forward(changed, mask)
        close(after.logits[:, :cut], before.logits[:, :cut])
        assert torch.equal(steps_after[:, :cut], steps[:, :cut])
        assert not torch.allclose(after.logits[:, cut:], before.logits[:, cut:])


def size_is_independent_of_steps(case):
    config = case.model.config
    deeper = {"num_encoder_steps": config.num_encoder_steps + 7, "num_decoder_steps": config.num_decoder_steps + 7}
    with torch.device("meta"):
        other = type(case.model)(type(config)(**{**config.to_dict(), **deeper}))
    table = 7 * config.hidden_size * (2 if case.sources else 1) if config.step_embedding == "learned" else 0
    assert other.num_parameters() == case.model.num_parameters() + table


def equals_the_plain_loop(case):
    ids, mask = tiny.pad(case.targets)
    if case.sources:
        labels = wanted = [(row + 3) % tiny.VOCABULARY for row in case.targets]
    else:
        labels, wanted = case.targets, [row[1:] for row in case.targets]
    output, encoder_steps, steps = case.forward(ids, mask, labels=tiny.pad(labels, -100)[0])

    close(output.logits[mask == 1], torch.cat([row.logits for row in case.expected]))
    assert torch.equal(steps[mask == 1], torch.cat([row.steps[-1] for row in case.expected]))
    assert not case.sources or torch.equal(encoder_steps, torch.cat([row.steps[0] for row in case.expected]))
    if case.act:
        assert len(steps[mask == 1].unique()) >= 3
        assert not case.sources or len(encoder_steps.unique()) >= 3

    pairs = list(zip(case.expected, wanted, strict=True))
    ponder_loss = sum(row.cost * len(labels) for row, labels in pairs) / sum(map(len, wanted))
    logits = torch.cat([row.logits[: len(labels)] for row, labels in pairs])
    loss = F.cross_entropy(logits, torch.cat(wanted)) + case.model.config.ponder_weight * ponder_loss
    close(output.ponder_loss, ponder_loss)
    close(output.loss, loss)
    close(tiny.gradients(case.model, output.loss), tiny.gradients(case.model, loss))


@torch.no_grad()
def survives_saving(case):
    ids, mask = tiny.pad(case.targets)
    before, encoder_steps, steps = case.forward(ids, mask)
    with tempfile.TemporaryDirectory() as folder:
        case.model.save_pretrained(folder)
        case.model = (AutoModelForSeq2SeqLM if case.sources else AutoModelForCausalLM).from_pretrained(folder)
        after, encoder_steps_after, steps_after = case.forward(ids, mask)
    close(after.logits, before.logits)
    assert torch.equal(steps_after, steps)
    assert not case.sources or torch.equal(encoder_steps_after, encoder_steps)


INVARIANTS = [
    cache_is_exact,
    rows_are_independent,
    future_is_hidden,
    size_is_independent_of_steps,
    equals_the_plain_loop,
    survives_saving,
]


@pytest.mark.parametrize("options", COMBINATIONS, ids=lambda options: "-".join(map(str, options.values())))
def test_a_combination(options):
    case = Case(options, sources=(5, 2, 4), targets=(6, 3, 5), seed=COMBINATIONS.index(options))
    assert case.usable
    for invariant in INVARIANTS:
        invariant(case)


@pytest.mark.parametrize("halting", OPTIONS["halting"])
def test_restarted_positions(halting):
    separator = tiny.rows(5, seed=0)[0][1].item()
    case = Case({"halting": halting, "position_restart_token_id": separator}, (5, 2, 4), (6, 3, 5), seed=0)
    assert case.usable and separator in case.sources[0][:-1]
    for invariant in INVARIANTS:
        invariant(case)


@st.composite
def cases(draw):
    options = {name: draw(st.sampled_from(values)) for name, values in OPTIONS.items()}
    options |= {
        "halting": draw(st.sampled_from(["act", "act", options["halting"]])),
        "halting_threshold": draw(st.sampled_from([0.99, 0.7])),
        "hidden_act": draw(st.sampled_from(["gelu", "silu"])),
        "num_attention_heads": draw(st.sampled_from([1, 2, 4])),
        "num_decoder_steps": draw(st.integers(4, 7)),
        "tie_word_embeddings": draw(st.booleans()),
        "attn_implementation": draw(st.sampled_from(["sdpa", "eager"])),
        "max_position_offset": draw(st.sampled_from([0, 50])),
    }
    others = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 12)), max_size=6))
    sources, targets = zip(draw(st.tuples(st.integers(4, 5), st.integers(5, 40))), *others, strict=True)
    decoder_only = options["halting"] != "input_length" and draw(st.booleans())
    return options, None if decoder_only else sources, targets, draw(st.integers(0, 2**16))


@settings(max_examples=30)
@given(cases())
def test_drawn_shapes_and_settings(drawn):
    case = Case(*drawn)
    assume(case.usable)
    for invariant in INVARIANTS:
        invariant(case)
