import logging
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForSeq2SeqLM

from tests.convert.original import Original
from tests.processes import ROOT
from tests.tiny import close
from transformers_ut.convert import convert, from_tensor2tensor

VECTORS = Path(os.environ.get("TENSOR2TENSOR_VECTORS", ROOT.parent / "shared" / "tensor2tensor"))
CASES = ["fixed", "fixed_postnorm", "sepconv", "two_layers", "act_basic", "act_accumulated"]
BIAS = "universal_transformer/body/decoder/universal_transformer_basic/rec_layer_0/ffn/conv1/bias"
needs_vectors = pytest.mark.skipif(
    not VECTORS.is_dir(), reason="Needs outputs of tensor2tensor itself: set TENSOR2TENSOR_VECTORS to their folder"
)


def check(model, original):
    output = model(original.source[None], labels=original.target[None])
    close(output.logits[0], original.logits)
    close((output.encoder_ponder_steps[0], output.decoder_ponder_steps[0]), original.ponder_times, 0)


def refused(source, message, **options):
    with pytest.raises(ValueError, match=re.escape(message)):
        convert(source, source / "out" / "model", **options)
    assert not (source / "out").exists()


@needs_vectors
@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_the_outputs_of_the_authors_code(case, tmp_path):
    convert(VECTORS / case, tmp_path)
    model = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    expected = {name: torch.tensor(array) for name, array in np.load(VECTORS / case / "io.npz").items()}
    source, target = expected["inputs"].long(), expected["targets"].long()
    output = model(source, source != 0, labels=target.masked_fill(target == 0, -100))
    print("largest difference", (output.logits - expected["logits"])[target != 0].abs().max().item())
    close(output.logits[target != 0], expected["logits"][target != 0])
    if case.startswith("act"):
        for stack, real in (("encoder", source != 0), ("decoder", target != 0)):
            assert output[f"{stack}_ponder_steps"][real].tolist() == expected[f"{stack}_ponder_times"][real].tolist()

    cache, logits = None, []
    for token in model.prepare_decoder_input_ids_from_labels(target).split(1, dim=1):
        output = model(source, source != 0, token, cache=cache, use_cache=True)
        cache, logits = output.cache, [*logits, output.logits]
    close(torch.cat(logits, dim=1)[target != 0], expected["logits"][target != 0])


@needs_vectors
def test_a_checkpoint_of_the_authors_code(tmp_path):
    pytest.importorskip("tensorflow", reason="Needs the tensorflow extra")
    for path in (VECTORS / "act_basic").iterdir():
        if path.suffix != ".npz":
            shutil.copyfile(path, tmp_path / path.name.replace("model.ckpt", "model.ckpt-1000"))
    (tmp_path / "model.ckpt-900.index").touch()
    close(from_tensor2tensor(tmp_path).state_dict(), from_tensor2tensor(VECTORS / "act_basic").state_dict(), 0)
    next(tmp_path.glob("*.data-*")).write_bytes(b"cut short")
    refused(tmp_path, "No weights load from")


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.fixed_dictionaries(
        {
            "vocabulary": st.integers(10, 50),
            "seed": st.integers(0, 2**16),
            "hidden_size": st.sampled_from([4, 8, 12]),
            "recurrence_type": st.sampled_from(["act", "basic"]),
            "act_type": st.sampled_from(["basic", "accumulated"]),
            "act_epsilon": st.sampled_from([0.01, 0.3]),
            "transformer_ffn_type": st.sampled_from(["fc", "sepconv"]),
            "num_inrecurrence_layers": st.integers(1, 2),
            "norm_epsilon": st.sampled_from([1e-6, 0.1]),
            "symbol_modality_num_shards": st.sampled_from([1, 16]),
            "use_target_space_embedding": st.booleans(),
            "target_space_id": st.integers(0, 31),
        }
    ),
    st.sampled_from([("n", "da"), ("none", "dan")]),
)
def test_drawn_settings_give_the_plain_arithmetic(hparams, norms):
    original = Original(**hparams, layer_preprocess_sequence=norms[0], layer_postprocess_sequence=norms[1])
    with tempfile.TemporaryDirectory() as folder:
        check(from_tensor2tensor(original.save(Path(folder))), original)


def test_what_training_left_behind_is_ignored_and_named(tmp_path, caplog):
    original = Original(
        recurrence_type="act", learning_rate=0.2, layer_prepostprocess_dropout=0.3, act_loss_weight=0.02
    )
    slots = [f"{BIAS}/Adam", f"training/{BIAS}/Adam_1", f"{BIAS}/Adafactor_2", "training/beta1_power", "global_step"]
    slots += ["loss_scale", "good_steps", "bad_steps"]
    original.variables = {f"{name}:0": value for name, value in original.variables.items()} | dict.fromkeys(slots, 7)
    with caplog.at_level(logging.INFO, "transformers_ut"):
        model = from_tensor2tensor(original.save(tmp_path))
    check(model, original)
    assert (model.config.dropout, model.config.ponder_weight) == (0.3, 0.02)
    assert "global_step" in caplog.text and "5 more" in caplog.text and "kept only row 0" in caplog.text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("recurrence_type", "lstm"),
        ("act_type", "global"),
        ("pos", "timing"),
        ("add_sru", True),
        ("self_attention_type", "dot_product_relative"),
        ("layer_postprocess_sequence", "dan"),
        ("shared_embedding_and_softmax_weights", False),
        ("weight_dtype", "bfloat16"),
        ("hidden_size", 9),
        ("num_heads", 3),
        ("act_max_steps", "4"),
        ("act_epsilon", 1),
        ("norm_epsilon", 0),
        ("target_space_id", 32),
        ("filter_size", None),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(name, value, tmp_path):
    original = Original(recurrence_type="act")
    original.hparams[name] = value
    if value is None:
        del original.hparams[name]
    refused(original.save(tmp_path), repr(name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda variables: variables.pop(BIAS), f"lacks the tensor {BIAS}"),
        (lambda variables: variables.update({f"{BIAS}2": np.ones(3)}), f"no place: {BIAS}2"),
        (lambda variables: variables.update({BIAS: np.ones(3)}), f"{BIAS} has the shape (3,), where (12,)"),
        (lambda variables: variables.update({BIAS: np.ones(12, int)}), f"{BIAS} holds torch.int64"),
        (lambda variables: variables[BIAS].fill_(np.nan), f"{BIAS} holds numbers that are not finite"),
        (lambda variables: variables.update({BIAS: np.array([{}])}), "No weights load from"),
    ],
)
def test_an_unfit_tensor_is_refused_by_name(change, message, tmp_path):
    original = Original()
    change(original.variables)
    refused(original.save(tmp_path), message)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("hparams.json", b"{", "hparams.json cannot be read"),
        ("hparams.json", b"[]", "must hold a JSON object"),
        ("hparams.json", None, "neither a config.json nor tensor2tensor's hparams.json"),
        ("weights.npz", b"PK\3\4", "No weights load from"),
        ("weights.npz", None, "has no weights"),
    ],
)
def test_a_damaged_folder(name, content, message, tmp_path):
    path = Original().save(tmp_path) / name
    path.unlink() if content is None else path.write_bytes(content)
    refused(tmp_path, message)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("20_8/shared", "20_8/input_emb", "must share one vocabulary"),
        ("universal_transformer/", "transformer/", "scopes are transformer."),
    ],
)
def test_a_run_that_its_settings_do_not_describe(old, new, message, tmp_path):
    original = Original()
    original.variables = {name.replace(old, new): value for name, value in original.variables.items()}
    refused(original.save(tmp_path), message)


def test_it_cannot_be_folded(tmp_path):
    refused(Original().save(tmp_path), "`layers_per_step` applies to Llama, T5", layers_per_step=1)


def test_without_tensorflow_the_latest_checkpoint_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    (Original().save(tmp_path) / "weights.npz").rename(tmp_path / "model.ckpt-900.index")
    (tmp_path / "model.ckpt-1000.index").touch()
    with pytest.raises(ImportError, match=r"model\.ckpt-1000 needs TensorFlow"):
        from_tensor2tensor(tmp_path)
