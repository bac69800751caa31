import json
import logging
import re
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, T5ForConditionalGeneration

from tests import tiny
from tests.convert.sources import refused
from tests.convert.t5 import save_t5
from tests.tiny import close
from transformers_ut.convert import convert, from_t5
from transformers_ut.training import load_model

QUERY = "decoder.block.1.layer.0.SelfAttention.q.weight"


@pytest.fixture
def source(tmp_path):
    save_t5(tmp_path / "t5")
    return tmp_path / "t5"


@torch.no_grad()
def check(model, t5, batch, tolerance=1e-4):
    real = batch["labels"] != -100
    ours, theirs = model(**batch).logits[real].float(), t5(**batch).logits[real]
    print(f"largest difference in {model.dtype}: {(ours - theirs).abs().max():.1e}")
    close(ours, theirs, tolerance)


@pytest.mark.slow
@settings(max_examples=16)
@given(
    model_type=st.sampled_from(["t5", "mt5"]),
    feed_forward_proj=st.sampled_from(["relu", "gated-gelu", "gated-silu"]),
    tie_word_embeddings=st.booleans(),
    num_heads=st.integers(1, 3),
    num_layers=st.integers(1, 3),
    layer_norm_epsilon=st.sampled_from([1e-6, 0.1]),
    seed=st.integers(0, 2**16),
)
def test_unfolded_it_is_t5(**drawn):
    with tempfile.TemporaryDirectory() as folder:
        t5, model = save_t5(Path(folder), **drawn), from_t5(folder)
    check(model, t5, tiny.batch(sources=(140, 3), targets=(5, 140)))  # beyond the last bucket of distances
    assert model.num_parameters() == t5.num_parameters()


@pytest.mark.parametrize("resaved", [False, True])
def test_mt5(resaved, tmp_path):
    """Transformers 5 saves it as tied, though it keeps an output layer of its own."""
    t5 = save_t5(tmp_path / "mt5", model_type="mt5", tie_word_embeddings=False)
    if resaved:
        t5.save_pretrained(tmp_path / "mt5")
    convert(tmp_path / "mt5", tmp_path / "out")
    model, batch = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out"), tiny.batch()
    check(model, t5, batch)
    del batch["labels"]
    assert torch.equal(*(each.generate(**batch, max_new_tokens=5) for each in (model, t5)))


def test_a_sentencepiece_model_is_tokenizer_enough(tmp_path):
    """The published mT5 has no tokenizer.json."""
    source, texts = tmp_path / "mt5", ["der Hund", "le chien", "собака"]
    save_t5(source, model_type="mt5", tokenizer_class="T5Tokenizer", vocab_size=32)
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").write_text('{"extra_ids": 0}')
    options = {"vocab_size": 21, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "hard_vocab_limit": False}
    SentencePieceTrainer.train(sentence_iterator=iter(texts), model_prefix=source / "spiece", **options)
    convert(source, tmp_path / "out")
    expected = SentencePieceProcessor(str(source / "spiece.model")).encode(texts, add_eos=True)
    assert AutoTokenizer.from_pretrained(tmp_path / "out")(texts).input_ids == expected


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("transition", ["relu", "gated-gelu"])
@pytest.mark.parametrize("options", [{}, {"layers_per_step": 2}])
@torch.no_grad()
def test_a_state_too_large_for_float16_is_scaled_down_exactly(options, transition, tied, tmp_path, monkeypatch):
    save_t5(tmp_path, loudness=1e5, feed_forward_proj=transition, tie_word_embeddings=tied, layer_norm_epsilon=0.1)
    model, batch = from_t5(tmp_path, **options), tiny.batch()
    monkeypatch.setattr("transformers_ut.convert.t5.fit_float16", lambda model: model)
    plain = from_t5(tmp_path, **options)
    logits = plain(**batch).logits
    assert torch.equal(model(**batch).logits, logits)
    assert not plain.half()(**batch).logits.isfinite().all()
    # Rounding alone costs such a model up to 3%, also where it is quiet enough to need no scaling.
    assert (model.half()(**batch).logits - logits).norm() < 0.04 * logits.norm()


def test_a_model_that_fits_float16_keeps_the_size_of_its_weights(tmp_path):
    theirs = save_t5(tmp_path, loudness=100).encoder.block[0].layer[1].DenseReluDense.wo.weight
    assert torch.equal(
        from_t5(tmp_path).get_parameter("model.encoder.recurrence.layers.0.transition.fc2.weight"), theirs
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["google-t5/t5-small", "google/flan-t5-small"])
def test_a_published_model(name, tmp_path):
    try:
        t5, tokenizer = T5ForConditionalGeneration.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    convert(name, tmp_path)
    model, texts = (
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path),
        ["translate English to German: Good day.", "A <extra_id_0>"],
    )
    inputs = AutoTokenizer.from_pretrained(tmp_path)(texts, padding=True, return_tensors="pt")
    assert inputs.input_ids.tolist() == tokenizer(texts, padding=True).input_ids
    ids = t5.generate(**inputs, max_new_tokens=6)
    assert torch.equal(model.generate(**inputs, max_new_tokens=6), ids)
    check(model, t5, {**inputs, "labels": ids[:, 1:].contiguous()}, 1e-3)
    half = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, dtype=torch.float16)
    check(half, t5, {**inputs, "labels": ids[:, 1:].contiguous()}, 0.1)


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("files", ["shards", "pickle"])
def test_other_kinds_of_files(files, tied, tmp_path):
    t5 = save_t5(tmp_path / "t5", tie_word_embeddings=tied)
    if files == "shards":
        t5.save_pretrained(tmp_path, max_shard_size="30KB")
        assert len(list(tmp_path.glob("*.safetensors"))) > 1
    else:
        t5.config.save_pretrained(tmp_path)
        torch.save(t5.state_dict(), tmp_path / "pytorch_model.bin")
    check(from_t5(tmp_path), t5, tiny.batch())


@pytest.mark.parametrize(
    ("fold", "groups", "said"),
    [
        ("spread", [[0], [3]], "layers 0, 3, without 1, 2."),
        ("first", [[0], [1]], "layers 0, 1, without 2, 3."),
        ("last", [[2], [3]], "layers 2, 3, without 0, 1."),
        ("average", [[0, 2], [1, 3]], "layers 0+2, 1+3, averaged."),
    ],
)
def test_folded_it_is_t5_with_its_layers_repeated(fold, groups, said, tmp_path, caplog):
    t5 = save_t5(tmp_path)
    with caplog.at_level(logging.INFO, "transformers_ut"):
        model = from_t5(tmp_path, layers_per_step=2, fold=fold)
    state = t5.state_dict()
    for name, value in dict(state).items():
        if (match := re.fullmatch(r"(.*block\.)(\d)(.*)", name)) and "relative" not in name:
            parts = [t5.get_parameter(f"{match[1]}{number}{match[3]}") for number in groups[int(match[2]) % 2]]
            state[name] = (sum(parts) / len(parts)).to(value)
    t5.load_state_dict(state)
    check(model, t5, tiny.batch())
    assert caplog.text.count(said) == 2


def test_stacks_of_two_depths_fold_to_two_numbers_of_steps(tmp_path):
    save_t5(tmp_path / "t5", num_decoder_layers=2)
    config = from_t5(tmp_path / "t5", layers_per_step=2).config
    assert (config.num_encoder_steps, config.num_decoder_steps) == (2, 1)
    refused(tmp_path / "t5", "num_layers 4 and num_decoder_layers 2")


@pytest.mark.slow
@pytest.mark.parametrize("moment", ["converting", "loading"])
def test_act_starts_at_full_depth_and_learns_to_halt(moment, source, tmp_path):
    convert(source, tmp_path / "out", layers_per_step=1, halting="act" if moment == "converting" else None)
    model, _ = load_model(tmp_path / "out", device="cpu", **({"halting": "act"} if moment == "loading" else {}))
    batch = tiny.batch(sources=(5, 5), targets=(4, 4))
    output, fixed = model(**batch), from_t5(source, layers_per_step=1)(**batch)
    assert output.encoder_ponder_steps.unique().tolist() == output.decoder_ponder_steps.unique().tolist() == [4]
    assert (output.logits - fixed.logits).norm() < 0.05 * fixed.logits.norm()

    model.config.ponder_weight = 0.5
    optimizer = torch.optim.Adam([value for name, value in model.named_parameters() if "halting" in name], 0.1)
    for _ in range(25):
        (output := model(**batch)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert output.encoder_ponder_steps.float().mean() < 3 and output.decoder_ponder_steps.float().mean() < 3


def test_a_halting_unit_that_was_lost_is_not_made_anew(source, tmp_path):
    convert(source, tmp_path / "out", layers_per_step=2, halting="act")
    path = tmp_path / "out" / "model.safetensors"
    save_file({name: value.clone() for name, value in load_file(path).items() if "halting" not in name}, path)
    with pytest.raises(ValueError, match=r"do not fit its config.*halting\.unit"):
        load_model(path.parent, halting="act")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers_per_step": 3}, "choose from [1, 2, 4], got 3"),
        ({"layers_per_step": 0}, "`layers_per_step` must be an integer of at least 1"),
        ({"layers_per_step": 2, "fold": "best"}, "`fold` must be one of"),
        ({"layers_per_step": 2, "halting": "basic"}, "`halting` must be one of 'none', 'act'"),
        ({"fold": "first"}, "`fold` has no effect"),
        ({"halting": "act"}, "`halting` has no effect"),
    ],
)
def test_a_wrong_option(options, message, source):
    refused(source, message, **options)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bart"}, "its model_type is 'bart'"),
        ({"relative_attention_max_distance": 64}, "sets 'relative_attention_max_distance' to 64"),
        ({"quantization_config": {"load_in_8bit": True}}, "sets 'quantization_config'"),
        ({"d_model": "wide"}, "d_model"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
        ({"num_layers": 3}, "no place: decoder.block.3"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(changes, message, source):
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    refused(source, message)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (QUERY, None, f"lacks the tensor {QUERY}"),
        (QUERY, (16, 8), f"{QUERY} has the shape (16, 8), where (8, 16)"),
        ("adapter.weight", (2,), "no place: adapter.weight"),
        ("decoder.embed_tokens.weight", (24, 16), "decoder.embed_tokens.weight differs from shared.weight"),
    ],
)
def test_an_unfit_tensor_is_refused_by_name_even_in_a_layer_that_folding_drops(name, shape, message, source):
    path = source / "model.safetensors"
    tensors = {key: value.clone() for key, value in load_file(path).items() if key != name}
    save_file(tensors | ({name: torch.ones(shape)} if shape else {}), path)
    refused(source, message, layers_per_step=1, fold="first")


@pytest.mark.parametrize(
    ("name", "message"),
    [("config.json", "damaged config"), ("model.safetensors", "No weights load"), ("tokenizer.json", "No tokenizer")],
)
def test_a_file_that_was_cut_short(name, message, source):
    (source / name).write_bytes((source / name).read_bytes()[:50])
    refused(source, message)


def test_a_damaged_generation_config_is_not_passed_over(source):
    (source / "generation_config.json").write_text('{"num_beams": ')
    with pytest.raises(OSError, match=r"generation_config\.json"):
        from_t5(source)
