"""Devices that the tests do not have: Apple's MPS, by torch's own list of its kernels, and the meta device."""

import contextlib
import functools
from importlib.resources import files
from unittest import mock

import pytest
import torch
import yaml
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import StaticCache

import transformers_ut as ut
from tests import tiny
from tests.model.invariants import dense_layout, packed
from tests.model.test_invariants import MORE_OPTIONS, OPTIONS
from transformers_ut.configuration_universal_transformer import PARTS, part_name

SEQ2SEQ, CAUSAL = ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForCausalLM
VALUES = {
    **OPTIONS,
    **{name: values for name, values in MORE_OPTIONS.items() if name not in ("decoder_only", "given_state")},
    "halting": [*MORE_OPTIONS["halting"], "stable"],
    "depth_distribution": ["lognormal_poisson"],
    "cache_steps": [2],
    "dropout": [0.1],
    "attention_dropout": [0.1],
    "label_smoothing": [0.1],
    "loss_at_every_step": [True],
    "max_position_offset": [9],
    "position_restart_token_id": [5],
}
NEEDS = {"state_init": {"input_injection": True}, "norm_before_coda": {"num_coda_layers": 1}}
ROW, GRID = torch.tensor([0, 1, 1]), torch.ones(3, 7, dtype=torch.long)
HEADS = [
    (CAUSAL, {}, {"labels": GRID}),
    (ut.UniversalTransformerForMaskedLM, {}, {"labels": GRID}),
    (ut.UniversalTransformerForTokenClassification, {}, {"labels": GRID}),
    (ut.UniversalTransformerForTokenClassification, {"input_injection": "answer"}, {"labels": GRID}),
    (ut.UniversalTransformerForSequenceClassification, {}, {"labels": ROW}),
    (ut.UniversalTransformerForSequenceClassification, {"pooling": "first"}, {"labels": torch.ones(3, 2)}),
    (ut.UniversalTransformerForSequenceClassification, {"num_labels": 1}, {"labels": ROW / 2}),
    (ut.UniversalTransformerForQuestionAnswering, {}, {"start_positions": ROW, "end_positions": ROW}),
]
# What `scaled_dot_product_attention` picks on a CPU. On MPS it picks that device's kernel, or plain products.
CHOSEN_BY_DEVICE = "_scaled_dot_product_flash_attention_for_cpu"


@functools.cache
def native_functions():
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_text(encoding="utf-8")
    return {entry["func"].partition("(")[0]: entry for entry in yaml.load(text, yaml.CSafeLoader)}


def runs_on_mps(name):
    entry = native_functions().get(name)
    if entry is None:  # A generated variant, or an op outside ATen.
        return False
    devices = {key.strip() for keys in entry.get("dispatch", ()) for key in keys.split(",")}
    if "structured_delegate" in entry and "MPS" not in devices:
        return runs_on_mps(entry["structured_delegate"])
    if "MPS" in devices or not devices:
        return True
    # A composite runs anywhere, unless it only fills a new tensor by its `out` variant, as `logspace` does.
    composite = "CPU" not in devices and any(key.startswith("Composite") and "Nested" not in key for key in devices)
    out = f"{name.partition('.')[0]}.out"
    return composite and (name == out or out not in native_functions() or runs_on_mps(out))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.in_float64 = set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.name().removeprefix("aten::")
        self.operators.add(name)
        if any(getattr(tensor, "dtype", None) == torch.float64 for tensor in tree_leaves((args, kwargs, result))):
            self.in_float64.add(name)
        return result

    def beyond_mps(self):
        lacking = {name for name in self.operators if not name.startswith(CHOSEN_BY_DEVICE) and not runs_on_mps(name)}
        # A training depth is always drawn on the CPU.
        return lacking - {"poisson"} | self.in_float64


def build(head, settings, steps):
    depth = {"num_encoder_steps": steps, "num_decoder_steps": steps}
    return head(tiny.config(**settings, **depth, tie_word_embeddings="embedding_size" not in settings))


@functools.cache
def all_settings():
    """The defaults, then every other value of every option, in as few models as will hold them."""
    apart, merged = [{}, {"self_attention": False}], []
    for name, values in VALUES.items():
        for value in values:
            if {name: value} not in apart and value != getattr(tiny.config(), name, "sdpa"):
                for settings in merged:
                    with contextlib.suppress(ValueError):
                        if name not in settings and tiny.config(**settings, **{name: value}):
                            settings[name] = value
                            break
                else:
                    merged.append({name: value, **NEEDS.get(name, {})})
    return apart + merged


def test_the_recorder_finds_what_mps_lacks():
    with Recorder() as recorder:
        torch.ones(2).double().cos()
        torch.ones(2).sin()
        torch.logspace(0, 1, 2)
    assert recorder.beyond_mps() == {"_to_copy", "cos", "logspace"}


def test_the_settings_have_every_part():
    for name, parts in PARTS.items():
        ours = {key for key, part in parts.items() if part.__module__.startswith("transformers_ut.")}
        of_heads = [settings[name] for _, settings, _ in HEADS if name in settings]
        assert ours == set(map(part_name, [*VALUES[name], *of_heads]))


@pytest.mark.slow
@pytest.mark.parametrize("layout", [contextlib.nullcontext, dense_layout], ids=["packed", "dense"])
@pytest.mark.filterwarnings("ignore:This loss leaves out the ponder cost")
def test_no_pass_needs_what_mps_lacks(layout):
    runs = [(SEQ2SEQ, settings, {"labels": tiny.batch()["labels"]}) for settings in all_settings()] + HEADS
    ids, positions = packed(tiny.rows(4, 3))
    with layout(), mock.patch.object(torch.Tensor, "is_mps", True):
        for head, settings, labels in runs:
            model, recorder = tiny.scramble(build(head, settings, 3), 0), Recorder()
            with recorder:
                model.train()(**tiny.inputs(side="left"), **labels).loss.backward()
                if head is SEQ2SEQ:
                    documents = {"position_ids": positions, "decoder_position_ids": positions}
                    with torch.no_grad():
                        cache = model.eval()(ids, decoder_input_ids=ids, **documents, use_cache=True).cache
                        model(ids, decoder_input_ids=ids[:, :1], position_ids=positions, cache=cache)
                elif head is CAUSAL:
                    model(ids, position_ids=positions).logits.sum().backward()
                    with torch.no_grad():
                        cache = model.eval()(ids, cache=StaticCache(model.config, max_cache_len=9)).cache
                        model(ids[:, :1], cache=cache)
            assert len(recorder.operators) > 30
            assert not recorder.beyond_mps(), (head, settings)


def shape_pass(head, settings, labels):
    with torch.device("meta"):
        model = build(head, settings, 2)
    assert all(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
    return model(**{name: value.to("meta") for name, value in {**tiny.inputs(), **labels}.items()})


@pytest.mark.slow
def test_every_option_has_a_shape_pass_on_the_meta_device():
    for settings in all_settings():
        output = shape_pass(SEQ2SEQ, settings, {"labels": GRID})
        assert output.logits.is_meta and output.logits.shape == (3, 7, tiny.VOCABULARY), settings


@pytest.mark.parametrize(("head", "settings", "labels"), HEADS)
def test_every_head_has_a_shape_pass_on_the_meta_device(head, settings, labels):
    output = shape_pass(head, settings, labels)
    assert output.loss.is_meta and output.loss.shape == () and output.ponder_steps.shape == (3, 7)
