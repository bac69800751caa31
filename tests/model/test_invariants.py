"""The six invariants, on combinations of the options, and on drawn shapes and further settings."""

import itertools
import random
from dataclasses import fields

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests import reference, tiny
from tests.model.invariants import FURTHER, INVARIANTS, Case, dense_layout, packed
from transformers_ut import UniversalTransformerConfig, UniversalTransformerForTokenClassification
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.model.parts.registry import is_built_in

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


DEFAULTS = {name: values[0] for name, values in OPTIONS.items()}


def covering():
    """Enough combinations for any three values of the options to meet."""
    chosen, met, rng = [], set(), random.Random(0)
    for names in itertools.combinations(OPTIONS, 3):
        for values in itertools.product(*(OPTIONS[name] for name in names)):
            if (triple := tuple(zip(names, values, strict=True))) not in met:
                drawn = [{name: rng.choice(OPTIONS[name]) for name in OPTIONS} | dict(triple) for _ in range(20)]
                chosen.append(max(drawn, key=lambda options: len(set(triples(options)) - met)))
                met.update(triples(chosen[-1]))
    return chosen


def whole_grid():
    grid = [DEFAULTS | dict(zip(GRID, values, strict=True)) for values in itertools.product(*GRID.values())]
    # Without self-attention, rotary and relative positions are one and the same model.
    return [options for options in grid if options["self_attention"] or options["position_embedding"] != "rotary"]


def cases_of(combinations, marks=()):
    return [pytest.param(options, id="-".join(map(str, options.values())), marks=marks) for options in combinations]


COVERING = covering()
COMBINATIONS = COVERING + whole_grid()


@pytest.mark.parametrize("options", cases_of(COVERING) + cases_of(whole_grid(), pytest.mark.exhaustive))
def test_a_combination(options):
    case = Case(options, sources=(5, 2, 4), targets=(6, 3, 5), seed=COMBINATIONS.index(options))
    assert case.usable
    for invariant in INVARIANTS:
        invariant(case)


MORE_OPTIONS = {
    "decoder_only": [False, True],
    "halting": [*OPTIONS["halting"], "confidence", "gate", "converged", "kl"],
    "position_embedding": [*OPTIONS["position_embedding"], "aligned", "learned", "grid", "neighbours"],
    "transition": OPTIONS["transition"],
    "norm_position": [*OPTIONS["norm_position"], "sandwich", "pre_post", "output"],
    "step_embedding": OPTIONS["step_embedding"],
    "layers_per_step": [1, 2],
    "num_blocks": [1, 2, 5],
    "input_injection": [False, True, "concat"],
    "state_init": ["input", "zeros", "random"],
    "given_state": [False, True],
    "norm_between_steps": [False, True],
    "norm_before_coda": [False, True],
    "backprop_steps": [None, 3],
    "halted_keys": ["projected", "last"],
    "qk_norm": [None, "head", "full"],
    "qk_bias": [False, True],
    "use_bias": [True, False],
    "num_prelude_layers": [0, 2],
    "num_coda_layers": [0, 2],
    "num_key_value_heads": [None, 2, 1],
    "embedding_size": [None, 6],
    "embedding_norm": [False, True],
    "type_vocab_size": [0, 2],
    "max_extra_steps": [0, 2],
    "attn_implementation": ["sdpa", "eager"],
}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "original_max_position_embeddings": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
}
REFUSED = [
    {"halting": "input_length", "decoder_only": True},
    {"halting": "input_length", "backprop_steps": 3},
    {"norm_before_coda": True, "num_coda_layers": 0},
    {"state_init": "zeros", "input_injection": False},
    {"state_init": "random", "input_injection": False},
    # Two passes can be compared only from the same first state, and a caller gives only the last stack's.
    {"state_init": "random", "given_state": False},
    {"state_init": "random", "decoder_only": False},
    {"state_init": "random", "halting": "input_length"},
]


def pairwise():
    """Enough combinations for any two values to meet."""
    rng, chosen, met = random.Random(0), [], set()

    def allowed(options):
        return not any(refused.items() <= options.items() for refused in REFUSED)

    def pairs(options):
        return set(itertools.combinations(options.items(), 2))

    for names in itertools.combinations(MORE_OPTIONS, 2):
        for values in itertools.product(*(MORE_OPTIONS[name] for name in names)):
            if (pair := tuple(zip(names, values, strict=True))) not in met and allowed(dict(pair)):
                endless = (
                    {name: rng.choice(all_) for name, all_ in MORE_OPTIONS.items()} | dict(pair)
                    for _ in itertools.count()
                )
                drawn = itertools.islice(filter(allowed, endless), 30)
                chosen.append(max(drawn, key=lambda options: len(pairs(options) - met)))
                met |= pairs(chosen[-1])
    return chosen


def test_every_choice_of_the_loop_is_combined():
    for field in fields(UniversalTransformerConfig):
        if "choices" in field.metadata and field.name not in (
            "hidden_act",
            "pooling",
            "pooler_act",
            "depth_distribution",
        ):
            assert set(field.metadata["choices"]) - {None} <= set((OPTIONS | MORE_OPTIONS)[field.name]), field.name


@pytest.mark.parametrize("options", cases_of(pairwise()))
def test_a_combination_in_every_layout(options):
    options = {**options, "num_attention_heads": 4, "tie_word_embeddings": options["embedding_size"] is None}
    if options["halting"] == "gate":
        options["halting_threshold"] = 0.8
    if options["position_embedding"] == "rotary" and options["qk_bias"]:
        options["rotary_scaling"] = LLAMA3
    sources, given_state = None if options.pop("decoder_only") else (5, 2, 4), options.pop("given_state")
    case = Case(options, sources, targets=(6, 3, 5), seed=0, given_state=given_state)
    assert case.usable
    for invariant in FURTHER + INVARIANTS:
        invariant(case)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("halting", "positions"), [*((rule, "sinusoidal") for rule in OPTIONS["halting"]), ("act", "aligned")]
)
def test_restarted_positions(halting, positions):
    separator = tiny.rows(5, seed=0)[0][1].item()
    options = {"halting": halting, "position_embedding": positions, "position_restart_token_id": separator}
    case = Case(options, (5, 2, 4), (6, 3, 5), seed=0)
    assert case.usable and separator in case.sources[0][:-1]
    for invariant in FURTHER + INVARIANTS:
        invariant(case)


# For each setting of a part: a model in which it counts.
OF_PARTS = [
    {"halting": "act", "halting_bias": 0.5},
    {"halting": "confidence", "halting_patience": 1, "step_loss_exponent": 2},
    {"halting": "confidence", "halting_patience": 3, "halting_in_training": True, "halting_dropout": 0.5},
    {"halting": "stable"},
    {"position_embedding": "rotary", "rotary_scaling": LLAMA3},
    {"position_embedding": "learned", "max_position_embeddings": 6},
    {"position_embedding": "grid", "grid_shape": [3, 2]},
]


def test_every_setting_of_every_part_has_its_case():
    ours = [part for parts in PARTS.values() for part in parts.values() if is_built_in(part)]
    named = {name for options in (*OF_PARTS, WHOLE_ROWS, NEIGHBOURS) for name in options}
    assert {name for part in ours for name in part.settings} <= named


@pytest.mark.parametrize("options", cases_of(OF_PARTS))
def test_the_settings_of_a_part(options):
    case = Case(options, (5, 2, 4), (6, 3, 5), seed=0)
    assert case.usable
    for invariant in FURTHER + INVARIANTS:
        invariant(case)


WHOLE_ROWS = {"halting": "confidence", "halting_whole_rows": True, "halting_threshold": 0.45, "num_encoder_steps": 9}


@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
def test_whole_rows_which_only_an_encoder_has(layout, tmp_path):
    model = tiny.model(UniversalTransformerForTokenClassification, num_labels=3, **WHOLE_ROWS)
    rows, plain = tiny.rows(7, 2, 5, 3, 1, 4), tiny.model(type(model), num_labels=3, halting="none")
    steps = [model(row[None]).ponder_steps[0] for row in rows]
    expected = torch.cat(
        [plain(row[None], num_encoder_steps=int(n[0])).logits[0] for row, n in zip(rows, steps, strict=True)]
    )
    assert len(torch.cat(steps).unique()) > 1
    model.save_pretrained(tmp_path)
    (ids, mask), (joined, positions) = tiny.pad(rows, side="left"), packed(rows)
    with layout():
        tiny.close(type(model).from_pretrained(tmp_path)(ids, mask).logits[mask == 1], expected)
        tiny.close(model(joined, position_ids=positions).logits[0], expected)


NEIGHBOURS = {"halting": "confidence", "halting_neighbours": 1, "halting_patience": 1, "halting_threshold": 0.5}


def with_neighbours(model, row):
    """A tagger's logits and steps, from the reference's block."""
    stack, config = reference.Stack(model, "encoder"), model.config
    stack.positions, stack.offset, stack.source = torch.arange(len(row)), 0, None
    state = model.get_input_embeddings()(row)
    running, steps, held, following = torch.ones(len(row), 1, dtype=torch.bool), 0, {}, state
    for step in range(1, config.num_encoder_steps + 1):
        if step > 1:
            stack.show_halted(following, ~running, step, held)
        state = torch.where(running, stack.block(stack.step_input(state, step), step, running, held), state)
        logits, steps = model.classifier(stack.finish(state)), steps + running[:, 0]
        unsure = running[:, 0] & (logits.softmax(-1).amax(-1) <= config.halting_threshold)
        reach = config.halting_neighbours
        waits = torch.tensor([[unsure[max(at - reach, 0) : at + reach + 1].any()] for at in range(len(row))])
        following, running = torch.where(running, stack.step_input(state, step + 1), following), running & waits
    return logits, steps


@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
@pytest.mark.parametrize("more", [{}, {"num_blocks": 5}, {"num_blocks": 2, "halting_neighbours": 2}])
def test_neighbours_which_only_an_encoder_has(layout, more):
    model = tiny.model(UniversalTransformerForTokenClassification, num_labels=3, **NEIGHBOURS | more)
    rows = tiny.rows(12, 2, 9, 3, 1, 14)
    logits, steps = map(torch.cat, zip(*(with_neighbours(model, row) for row in rows), strict=True))
    (ids, mask), (joined, positions) = tiny.pad(rows, side="left"), packed(rows)
    with layout():
        padded, together = model(ids, mask), model(joined, position_ids=positions)
        model.config.halting_neighbours = 0
        alone = model(ids, mask).ponder_steps[mask == 1]
    tiny.close(padded.logits[mask == 1], logits)
    tiny.close(together.logits[0], logits)
    assert padded.ponder_steps[mask == 1].tolist() == steps.tolist() != alone.tolist()
    assert len(steps.unique()) > 1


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
        "scale_embedding": draw(st.sampled_from([True, False])),
        "attn_implementation": draw(st.sampled_from(["sdpa", "eager"])),
        "max_position_offset": draw(st.sampled_from([0, 50])),
    }
    others = draw(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 12)), max_size=6))
    sources, targets = zip(draw(st.tuples(st.integers(4, 5), st.integers(5, 40))), *others, strict=True)
    decoder_only = options["halting"] != "input_length" and draw(st.booleans())
    return options, None if decoder_only else sources, targets, draw(st.integers(0, 2**16))


@pytest.mark.slow
@settings(max_examples=12)
@given(cases())
def test_drawn_shapes_and_settings(drawn):
    case = Case(*drawn)
    assume(case.usable)
    for invariant in INVARIANTS:
        invariant(case)
