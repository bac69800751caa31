import json
import re
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import looped
from tests import tiny
from tests.convert.looped import FAMILIES, first_state, save_looped
from tests.convert.sources import edit_config, refused
from tests.processes import ROOT
from tests.tiny import close
from transformers_ut.convert import convert, from_looped

RECORDED = ROOT.parent / "shared/looped"
every_family = pytest.mark.parametrize("family", FAMILIES)


def padded(ids, state, pads=(3, 1)):
    """Each row after its own number of padding tokens, and so cut short."""
    mask = torch.arange(ids.shape[1]) >= torch.tensor(pads)[:, None]
    ids, *states = (torch.stack([*map(torch.roll, x, pads, (0, 0))]) for x in (ids, *state.values()))
    return {"input_ids": ids, "attention_mask": mask.long(), **dict(zip(state, states, strict=True))}


@every_family
@torch.no_grad()
def test_it_gives_what_the_authors_code_recorded(family, tmp_path):
    if not (RECORDED / family).exists():
        pytest.skip(f"The outputs of the authors' code are not in {RECORDED}")
    convert(RECORDED / family, tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    recorded = {name: torch.tensor(value) for name, value in np.load(RECORDED / family / "io.npz").items()}
    ids, starts = recorded["input_ids"], {"": None}
    if "initial_state" in recorded:  # The state of the last new token is never read.
        starts[""] = F.pad(torch.cat((recorded["initial_state"], recorded["later_state"]), 1), (0, 0, 0, 1))
        starts["_zero"] = torch.zeros_like(starts[""])
    cases = {f"logits{end}": (start, None) for end, start in starts.items()}
    cases |= {name: (starts[""], int(name[7:])) for name in recorded if re.fullmatch(r"logits_\d+", name)}
    assert len(cases) >= 3
    for name, (start, steps) in cases.items():
        state = {} if start is None else {"initial_state": start[:, :12]}
        logits = model(ids, **state, num_decoder_steps=steps).logits
        print(f"{family} {name}: {(logits - recorded[name]).abs().max():.1e}")
        close(logits, recorded[name])
        first, second = model(**padded(ids, state), num_decoder_steps=steps).logits
        close([first[3:], second[1:]], [recorded[name][0, :-3], recorded[name][1, :-1]])
    for end, start in starts.items():
        for cache in ("dynamic", "static"):
            call = {"max_new_tokens": 8, "eos_token_id": None, "cache_implementation": cache}
            call |= {} if start is None else {"initial_state": F.pad(start, (0, 0, 2, 0))}
            text = model.generate(F.pad(ids, (2, 0)), attention_mask=F.pad(torch.ones_like(ids), (2, 0)), **call)
            assert torch.equal(text[:, -8:], recorded[f"greedy{end}"])
    if family == "ouro":
        close(model(ids, output_steps=True).exit_probabilities, recorded["exit_probabilities"], 1e-5)
        for threshold in (0.5, 0.8):  # Tokens read the same keys as in the authors' code until an earlier one stops.
            output, steps = model(ids, halting_threshold=threshold), recorded[f"exit_steps_{threshold}"]
            alike = steps == steps.cummin(1).values
            assert output.ponder_steps[alike].tolist() == steps[alike].tolist()
            close(output.logits[alike], recorded[f"logits_exit_{threshold}"][alike])


@every_family
@settings(max_examples=3)
@given(steps=st.none() | st.integers(1, 5), head=st.sampled_from([6, 4]), switch=st.booleans(), seed=st.integers(0, 99))
@torch.no_grad()
def test_it_is_the_plain_reference(family, steps, head, switch, seed):
    changes = {"head_dim": head} | ({"skip_loop_final_norm": switch} if family == "nanbeige" else {})
    with tempfile.TemporaryDirectory() as folder:
        authors, model = save_looped(Path(folder), family, **changes), from_looped(folder)
    batch, state = tiny.inputs((9, 2, 5), seed, side="left"), first_state(model, 3, 13)
    text = model.generate(**batch, **state, max_new_tokens=4, eos_token_id=None, num_decoder_steps=steps)
    mask = F.pad(batch["attention_mask"], (0, 4), value=1)
    logits = model(text, mask, **state, num_decoder_steps=steps).logits
    for row, real in enumerate(mask.bool()):
        expected = authors(text[row, real][None], *(x[row, real][None] for x in state.values()), steps=steps).logits[0]
        close(logits[row, real], expected)
        assert torch.equal(text[row, -4:], expected[-5:-1].argmax(-1))


def test_ouro_runs_every_loop_and_gives_its_exit_probabilities(tmp_path, caplog):
    authors, ids = save_looped(tmp_path, "ouro", early_exit_threshold=0.5), tiny.inputs((6, 6))["input_ids"]
    model = from_looped(tmp_path)
    output, (first, second, _) = model(ids, output_steps=True), authors(ids).gates
    expected = torch.stack((first, (1 - first) * second, (1 - first) * (1 - second)), -1)
    close(output.exit_probabilities, expected, 1e-5)
    assert output.ponder_steps.unique().tolist() == [3] and "early_exit_threshold is 0.5" in caplog.text
    assert model(ids, halting_threshold=0.5).ponder_steps.min() == 1 and model.config.halted_keys == "last"


def test_huginn_keeps_its_recipe(tmp_path):
    save_looped(tmp_path, "huginn")
    model = from_looped(tmp_path)
    fields = ("state_init", "state_init_std", "backprop_steps", "depth_distribution", "max_position_embeddings")
    assert [getattr(model.config, name) for name in fields] == ["random", 4 * 0.2, 2, "lognormal_poisson", 32]
    assert model.lm_head.weight is model.get_input_embeddings().weight


@every_family
def test_shards_keep_their_precision_and_their_code_is_not_run(family, tmp_path, monkeypatch):
    monkeypatch.setattr(looped, "SHARD_BYTES", 2000)
    authors = save_looped(source := tmp_path / "source", family, torch.bfloat16)
    (source / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    convert(source, tmp_path / "out")
    assert len(list(source.glob("*.safetensors"))) > 2 and not (tmp_path / "ran").exists()
    assert {tensor.dtype for tensor in load_file(tmp_path / "out/model.safetensors").values()} == {torch.bfloat16}
    model, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "out"), tiny.inputs((6, 6))["input_ids"]
    assert model.dtype == torch.bfloat16 and model.generate(ids, min_new_tokens=2, max_new_tokens=2).shape == (2, 8)
    state = first_state(model, 2, 6)
    close(model.float()(ids, **state).logits, authors(ids, *state.values()).logits)


@every_family
def test_tokenizer_chat_template_and_generation_config_carry_over(family, tmp_path):
    """GPT2Tokenizer, which Ouro names, would lose the splitting of digits in Transformers 5."""
    save_looped(source := tmp_path / "source", family)
    words = ["<pad>", "</s>", "a", "1", "2", "12", "b"]
    core = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, [("1", "2")]))
    core.pre_tokenizer = pre_tokenizers.Digits(individual_digits=True)
    core.save(str(source / "tokenizer.json"))
    names = {"tokenizer_class": "GPT2Tokenizer", "pad_token": "<pad>", "eos_token": "</s>", "bos_token": "</s>"}
    names |= {"unk_token": "<pad>", "chat_template": "{% for message in messages %}a{{ message.content }}{% endfor %}"}
    (source / "tokenizer_config.json").write_text(json.dumps(names))
    generation = {"do_sample": True, "temperature": 0.6, "eos_token_id": [1, 5]}
    (source / "generation_config.json").write_text(json.dumps(generation))
    convert(source, tmp_path / "out")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "12"}]).input_ids == [2, 3, 4]
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config
    assert {name: getattr(saved, name) for name in generation} == generation


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("tokenizer.json", "{", "No tokenizer loads"),
        ("tokenizer_config.json", '{"auto_map": {"AutoTokenizer": ["own.Tokenizer", null]}}', "sets 'auto_map'"),
    ],
)
def test_a_tokenizer_that_cannot_carry_over_is_refused(file, text, message, tmp_path):
    save_looped(tmp_path / "source", "ouro")
    (tmp_path / "source" / file).write_text(text)
    refused(tmp_path / "source", message)


@pytest.mark.parametrize("generation", [None, {"eos_token_id": [65505, 65508], "pad_token_id": 65509}])
def test_a_retrofit_ends_with_its_own_token_and_not_with_huginns(generation, tmp_path):
    save_looped(tmp_path, "recurrent-llama", vocab_size=65536)
    if generation:
        (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    model = from_looped(tmp_path)
    for config in (model.config, model.generation_config):
        assert (config.pad_token_id, config.bos_token_id, config.eos_token_id) == (0, None, 1)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("ouro", {"early_exit_step": 1}, "'early_exit_step' to 1"),
        ("ouro", {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1}, "'sliding_window' to 4"),
        ("ouro", {"layer_types": ["full_attention", "sliding_attention"]}, "'layer_types'"),
        ("ouro", {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "'rope_type' to 'dynamic'"),
        ("ouro", {"total_ut_steps": 0}, "`total_ut_steps` must be"),
        ("ouro", {"architectures": ["OuroForSequenceClassification"]}, "OuroForSequenceClassification"),
        ("nanbeige", {"enable_double_loop_split": True}, "'enable_double_loop_split' to True"),
        ("nanbeige", {"enable_depth_attention": True}, "'enable_depth_attention'"),
        ("nanbeige", {"loop_loss_weights": [0.2, 0.3]}, "'loop_loss_weights'"),
        ("nanbeige", {"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ("huginn", {"injection_type": "add"}, "'injection_type' to 'add'"),
        ("huginn", {"test_time_noise": 0.1}, "'test_time_noise' to 0.1"),
        ("huginn", {"qk_bias": False}, "no place: transformer.coda.0.attn.qk_bias"),
        ("huginn", {"init_values": {"std": 0.1, "embed_scale": 3}}, "'embed_scale' to 3"),
        ("huginn", {"init_values": {}}, "init_values must have"),
        ("huginn", {"without": ["n_embd"]}, "it lacks n_embd"),
        ("recurrent-llama", {"nonlin_name": "GELU"}, "'nonlin_name'"),
        ("recurrent-olmo", {"n_layers_in_coda": 2}, "lacks the tensor transformer.coda.1"),
    ],
)
def test_what_we_lack_is_refused_by_name(family, changes, message, tmp_path):
    save_looped(tmp_path / "source", family)
    edit_config(tmp_path / "source", **changes)
    refused(tmp_path / "source", message)


def test_the_benchmark_of_exits_has_a_mean_of_two_loops(monkeypatch, capsys):
    monkeypatch.setattr(looped, "OURO", FAMILIES["ouro"] | {"hidden_size": 64, "total_ut_steps": 4})
    monkeypatch.setattr("sys.argv", ["looped", "exits"])
    looped.main()
    rows = [line.split(" | ")[2:4] for line in capsys.readouterr().out.splitlines()[2:]]
    assert rows == [[f"{4 * n}, {3 * n}, {2 * n}, {n}", "2.00"] for n in (2, 1, 16, 8)]
