import copy
import json
import logging
import re
import tempfile

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks import commands, folding
from tests import tiny
from tests.convert.looped import LLAMA_3
from tests.convert.sources import edit_config, edit_tensors, refused, save
from tests.data.conftest import cache  # noqa: F401
from tests.tiny import close
from transformers_ut import cli
from transformers_ut.convert import convert, from_llama

FOLDED = {"num_prelude_layers": 2, "num_coda_layers": 1, "layers_per_step": 2}


@torch.no_grad()
def check(model, llama):
    batch = tiny.inputs((30, 3, 9))
    real = batch["attention_mask"].bool()
    close(model(**batch).logits[real], llama(**batch).logits[real])
    prompts = {**tiny.inputs(side="left"), "max_new_tokens": 4}
    assert torch.equal(model.generate(**prompts), llama.generate(**prompts))


@pytest.fixture
def source(tmp_path):
    save(tmp_path / "llama", "LlamaForCausalLM", num_hidden_layers=7)
    return tmp_path / "llama"


@pytest.mark.parametrize(
    ("family", "biases"),
    [
        ("Llama", {}),
        ("Llama", {"attention_bias": True}),
        ("Llama", {"mlp_bias": True}),
        ("Mistral", {}),
        ("Qwen2", {}),
        ("Qwen3", {}),
        ("Qwen3", {"attention_bias": True}),
        ("Olmo2", {}),
    ],
)
@settings(max_examples=4)
@given(
    drawn=st.fixed_dictionaries(
        {
            "num_key_value_heads": st.sampled_from([2, 1, 4]),
            "head_dim": st.sampled_from([6, 4]),
            "tie_word_embeddings": st.booleans(),
            "rms_norm_eps": st.sampled_from([0.1, 1e-6]),
            "rope_theta": st.sampled_from([30, 1e6]),
            "seed": st.integers(0, 2**16),
        }
    )
)
def test_unfolded_it_is_the_original(family, biases, drawn):
    with tempfile.TemporaryDirectory() as folder:
        llama, model = save(folder, f"{family}ForCausalLM", **drawn, **biases), from_llama(folder)
    check(model, llama)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == drawn["tie_word_embeddings"]


@pytest.mark.parametrize(
    "scaling",
    [
        LLAMA_3,
        {"type": "linear", "factor": 2.0},
        {"rope_type": "yarn", "factor": 4.0},
        {"rope_type": "yarn", "factor": None, "original_max_position_embeddings": 16, "beta_fast": 2},
    ],
)
def test_rotary_scaling(scaling, tmp_path):
    save(source := tmp_path / "source", "LlamaForCausalLM", head_dim=8)
    edit_config(source, without=["rope_parameters"], rope_theta=30.0, rope_scaling=scaling)
    convert(source, tmp_path / "out")
    check(*(AutoModelForCausalLM.from_pretrained(folder) for folder in (tmp_path / "out", source)))


@pytest.mark.parametrize(("family", "changes"), [("Qwen3", {}), ("Olmo2", {}), ("Llama", {"rope_scaling": LLAMA_3})])
def test_each_kind_of_layer_folds(family, changes, tmp_path):
    llama = save(tmp_path, f"{family}ForCausalLM", num_hidden_layers=7, head_dim=6, **copy.deepcopy(changes))
    for repeated, kept in ((3, 5), (4, 2)):
        llama.model.layers[repeated].load_state_dict(llama.model.layers[kept].state_dict())
    check(model := from_llama(tmp_path, **FOLDED), llama)
    assert model.config.halted_keys == "last"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_stored_precision_is_kept_and_no_tensor_is_rounded(dtype, tmp_path):
    save(tmp_path, "Qwen2ForCausalLM", num_hidden_layers=7).to(dtype).save_pretrained(tmp_path)
    assert {value.dtype for value in from_llama(tmp_path, **FOLDED, halting="act").parameters()} == {dtype}
    edit_tensors(tmp_path, {"model.norm.weight": 1 + torch.rand(16)})
    check(from_llama(tmp_path), AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32))


def test_files_of_earlier_versions_of_transformers(source):
    edit_config(source, without=["rope_parameters", "head_dim"], rope_theta=30, rope_scaling=None, pad_token_id=-1)
    edit_tensors(source, {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)})
    (source / "generation_config.json").write_text('{"temperature": 0.9, "eos_token_id": 1, "pad_token_id": 0}')
    convert(source, source.parent / "out")
    check(*(AutoModelForCausalLM.from_pretrained(folder) for folder in (source.parent / "out", source)))


def test_a_window_that_qwen_does_not_use_is_no_obstacle(tmp_path):
    qwen = save(tmp_path, "Qwen2ForCausalLM")
    edit_config(tmp_path, without=["layer_types"], sliding_window=2, use_sliding_window=False, max_window_layers=0)
    check(from_llama(tmp_path), qwen)


def test_tokenizer_chat_template_and_generation_config_carry_over(source, tmp_path):
    template = "{% for message in messages %}a {{ message.content }} b {% endfor %}"
    tiny.tokenizer(chat_template=template, padding_side="left").save_pretrained(source)
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [1, 5], "repetition_penalty": 1.1}
    (source / "generation_config.json").write_text(json.dumps(generation))
    convert(source, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "c"}]).input_ids == [3, 5, 4]
    assert (len(tokenizer), tokenizer.padding_side) == (24, "left")
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert {name: getattr(saved, name) for name in generation} == generation


@pytest.mark.parametrize(
    ("options", "layers", "said"),
    [
        (FOLDED, [[0], [1], [2], [5], [2], [5], [6]], "layers 2, 5, without 3, 4."),
        (FOLDED | {"fold": "last"}, [[0], [1], [4], [5], [4], [5], [6]], "layers 4, 5, without 2, 3."),
        (FOLDED | {"fold": "average"}, [[0], [1], [2, 4], [3, 5], [2, 4], [3, 5], [6]], "2+4, 3+5, averaged."),
        ({"layers_per_step": 1}, [[0]] * 7, "layers 0, without 1, 2"),
        ({"num_prelude_layers": 1, "num_coda_layers": 2}, [[number] for number in range(7)], ""),
    ],
)
def test_folded_it_is_the_original_with_its_middle_repeated(options, layers, said, source, tmp_path, caplog):
    with caplog.at_level(logging.INFO, "transformers_ut"):
        convert(source, tmp_path / "out", **options)
    llama = AutoModelForCausalLM.from_pretrained(source)
    old = [{name: value.clone() for name, value in layer.state_dict().items()} for layer in llama.model.layers]
    for layer, group in zip(llama.model.layers, layers, strict=True):
        layer.load_state_dict({name: sum(old[number][name] for number in group) / len(group) for name in old[0]})
    check(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), llama)
    assert said in caplog.text


def test_a_fold_with_a_coda_can_halt_by_confidence(source):
    model = from_llama(source, **FOLDED, halting="confidence")
    close(model(**tiny.inputs()).logits, from_llama(source, **FOLDED)(**tiny.inputs()).logits)


def test_act_starts_at_full_depth(source):
    output, fixed = (from_llama(source, **FOLDED, halting=rule)(**tiny.inputs()) for rule in ("act", "none"))
    assert torch.equal(output.ponder_steps, 2 * tiny.inputs()["attention_mask"])
    assert 0 < (output.logits - fixed.logits).norm() < 0.05 * fixed.logits.norm()


OLD = {"without": ["rope_parameters"]}
LONG = {"short_factor": [1.0, 1.0], "long_factor": [2.0, 2.0], "original_max_position_embeddings": 16, "factor": 4.0}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Llama", {**OLD, "rope_scaling": {"type": "dynamic", "factor": 2.0}}, "'rope_type' to 'dynamic'"),
        ("Qwen3", {"rope_parameters": {"rope_type": "longrope", "rope_theta": 1e6, **LONG}}, "to 'longrope'"),
        ("Llama", {"partial_rotary_factor": 0.5}, "'partial_rotary_factor' to 0.5"),
        ("Llama", {"rope_interleaved": True}, "'rope_interleaved'"),
        ("Llama", {"is_causal": False}, "'is_causal'"),
        ("Llama", {"auto_map": {"AutoModelForCausalLM": "mine.Model"}}, "'auto_map'"),
        ("Llama", {"quantization_config": {"quant_method": "gptq"}}, "'quantization_config'"),
        ("Llama", {"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ("Llama", {"num_hidden_layers": 1}, "no place: model.layers.1"),
        ("Llama", {"model_type": "gemma"}, "its model_type is 'gemma'"),
        ("Mistral", {"sliding_window": 8}, "'sliding_window' to 8"),
        ("Mistral", {"without": ["sliding_window"]}, "'sliding_window' to 4096"),
        (
            "Qwen2",
            {"without": ["layer_types"], "use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
            "'sliding_window' to 8",
        ),
    ],
)
def test_a_feature_that_we_lack_is_refused_by_name(family, changes, message, tmp_path):
    save(tmp_path / "source", f"{family}ForCausalLM")
    edit_config(tmp_path / "source", **changes)
    refused(tmp_path / "source", message)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (FOLDED | {"layers_per_step": 3}, "the 4 layers between prelude and coda: choose from [1, 2, 4], got 3"),
        ({"num_prelude_layers": 4, "num_coda_layers": 3}, "leave none of the 7 layers"),
        ({"num_coda_layers": -1}, "`num_coda_layers` must be an integer of at least 0"),
        ({"halting": "act"}, "`halting` has no effect"),
        (FOLDED | {"halting": "basic"}, "`halting` must be one of"),
    ],
)
def test_a_wrong_option(options, message, source):
    refused(source, message, **options)


@pytest.mark.slow
def test_the_benchmark_trains_the_fold_and_its_layers_run_once_on_other_novels_than_it_scores(
    source, tmp_path, monkeypatch, capsys
):
    (novels := tmp_path / "train-novels").mkdir()
    for name, line in (("held", "a b c"), ("other", "d e f")):
        (novels / f"{name}.txt").write_text(f"{line}\n" * 4)
    monkeypatch.setattr(commands, "run", lambda words, **_: cli.main(words[3:]))  # saves four start-ups
    monkeypatch.setattr(folding, "FOLD", {"layers_per_step": 1})
    monkeypatch.setattr(folding, "WORDS", 4)
    monkeypatch.setitem(folding.TRAINING, "learning_rate", 0.02)
    arguments = [tmp_path, "--source", source, "--updates", 2, "--work", work := tmp_path / "work"]
    monkeypatch.setattr("sys.argv", ["folding", *map(str, arguments)])
    folding.main()
    assert [(work / f"{name}.txt").read_text() for name in ("train", "test")] == [
        "d e f d e f\n" * 2,
        "a b c a b c\n" * 2,
    ]
    assert [AutoConfig.from_pretrained(work / name).num_decoder_steps for name in ("looped", "once")] == [7, 1]
    table = capsys.readouterr().out.partition("| perplexity | untrained")[2]
    assert len(set(re.findall(r"\d+\.\d", table))) == 5
