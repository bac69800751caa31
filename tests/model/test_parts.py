"""A halting rule, a transition, a position embedding and an attention function of a user's own."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from transformers import AttentionInterface, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import transformers_ut as ut
from tests import tiny, trainers
from tests.model import invariants
from tests.tiny import close
from transformers_ut.configuration_universal_transformer import PARTS

EXAMPLES = [Path(__file__).parents[2] / "examples" / name for name in ("pondernet.py", "parcae.py")]


class Pooling(ut.Transition):
    settings = {"window": 2}

    def __init__(self, config, causal):
        super().__init__(config, causal)
        self.window, self.mix = config.window, nn.Linear(config.hidden_size, config.hidden_size)

    def forward(self, x, neighbours):
        means = neighbours.slide(x, lambda rows: rows.unfold(1, self.window, 1).mean(-1), before=self.window - 1)
        return self.mix(means.tanh())


class Slopes(ut.PositionEmbedding):
    def __init__(self, config, causal):
        super().__init__(config, causal)
        self.slopes = nn.Parameter(torch.linspace(0.1, 1, config.num_attention_heads))

    def bias(self, queries, keys):
        return -self.slopes[:, None, None] * (keys[:, None, None, :] - queries[:, None, :, None]).abs()


@pytest.fixture
def example(monkeypatch):
    for field, parts in PARTS.items():
        monkeypatch.setitem(PARTS, field, dict(parts))
    ut.register_transition("pooling", Pooling)
    ut.register_position_embedding("slopes", Slopes)
    return {path.stem: runpy.run_path(str(path)) for path in EXAMPLES}


OWN = [
    ("halting", "pondernet", {"prior_halting": 0.6, "halting_threshold": 0.8}, "halting.unit.1.weight"),
    ("input_injection", "parcae", {"state_init": "zeros"}, "log_rate"),
    ("transition", "pooling", {"window": 3}, "mix.weight"),
    ("position_embedding", "slopes", {}, "slopes"),
]


@pytest.mark.slow
@pytest.mark.parametrize(("field", "name", "settings", "weight"), OWN)
def test_a_part_trains_generates_and_reloads(example, field, name, settings, weight, tmp_path):
    model = tiny.model(**{field: name}, **settings)
    before = {key: value.clone() for key, value in model.state_dict().items() if key.endswith(weight)}
    trainer = trainers.trainer(model, tmp_path, learning_rate=0.05)
    trainer.train()
    trainer.save_model()
    assert len(before) == 2 and not any(torch.equal(model.state_dict()[key], old) for key, old in before.items())

    options = {**tiny.inputs(), "max_new_tokens": 6, "min_new_tokens": 6, "no_repeat_ngram_size": 2, "num_beams": 2}
    ids = model.eval().generate(**options, use_cache=False)
    loaded = AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    assert {key: getattr(loaded.config, key) for key in settings} == settings
    close(loaded(**tiny.batch()).logits, model(**tiny.batch()).logits, 1e-5)
    assert torch.equal(loaded.generate(**options), ids)
    assert torch.equal(loaded.generate(**options, cache_implementation="static"), ids)

    del PARTS[field][name]
    with pytest.raises(ValueError, match=f"`{field}` must be .*`register_.*got '{name}'.*`trust_remote_code=True`"):
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path)
    carried = AutoModelForSeq2SeqLM.from_pretrained(tmp_path, trust_remote_code=True)
    assert torch.equal(carried.generate(**options), ids)
    with pytest.raises(ValueError, match="needs `trust_remote_code=True`"):
        AutoModelForSeq2SeqLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(("field", "name", "settings", "weight"), OWN)
@torch.no_grad()
def test_a_part_gets_packing_and_the_dense_layout_for_nothing(example, field, name, settings, weight):
    model, rows = tiny.model(ut.UniversalTransformerForCausalLM, **{field: name}, **settings), tiny.rows(6, 3, 5)
    apart = torch.cat([model(row[None]).logits for row in rows], dim=1)
    ids, positions = invariants.packed(rows)
    close(model(ids, position_ids=positions).logits, apart)
    with invariants.dense_layout():
        output = model(ids, position_ids=positions)
    close(output.logits, apart)
    assert len(output.ponder_steps.unique()) > 1


def test_pondernets_loss_is_the_papers(example):
    model = tiny.model(ut.UniversalTransformerForTokenClassification, halting="pondernet", prior_halting=0.25).train()
    ids, chances = tiny.rows(6)[0][None], []
    model.model.encoder.recurrence.halting.unit.register_forward_hook(lambda *call: chances.append(call[2].sigmoid()))
    output = model(ids, labels=ids % 2, output_steps=True)

    def distribution(halts):
        halts = F.pad(halts[..., :-1], (0, 1), value=1)
        return halts * F.pad((1 - halts).cumprod(-1)[..., :-1], (1, 0), value=1)

    p, prior = distribution(torch.cat(chances[::2], dim=1)), distribution(torch.full((5,), 0.25))
    losses = torch.stack([F.cross_entropy(logits[0], ids[0] % 2, reduction="none") for logits in output.step_logits], 1)
    close(output.loss, (p * losses).sum(1).mean() + 0.1 * (p * (p / prior).log()).sum(1).mean())


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_is_short_and_runs(example, path, tmp_path, capsys):
    assert len(path.read_text().splitlines()) <= 80 and "transformers_ut." not in path.read_text()
    example[path.stem]["main"](str(tmp_path), "3")
    assert capsys.readouterr().out.endswith(": True\n")


@pytest.mark.parametrize("coda", [0, 2])
@torch.no_grad()
def test_a_rule_gets_the_right_logits_without_declaring_that_it_reads_them(example, coda):
    seen = []

    class Reader(ut.HaltingRule):
        def forward(self, step, memory):
            seen.append(step.logits())
            return ut.Verdict(False)

    ut.register_halting_rule("reader", Reader)
    model, ids = tiny.model(ut.UniversalTransformerForCausalLM, halting="reader", num_coda_layers=coda), tiny.rows(6)[0]
    model(ids[None, 4:], cache=model(ids[None, :4]).cache)
    read = [torch.cat(pair)[None] for pair in zip(seen[:5], seen[5:], strict=True)]
    close(read, [model(ids[None], num_decoder_steps=cap).logits for cap in range(1, 6)])
    if coda:
        Reader.reads_head = False
        with pytest.raises(ValueError, match="Reader reads the head, but declares `reads_head = False`"):
            model(ids[None])


def test_a_part_that_was_swapped_in_is_not_saved_as_the_stock_one(tmp_path):
    class Eager(PARTS["halting"]["act"]):
        pass

    model = tiny.model()
    model.model.encoder.recurrence.halting = Eager(model.config)
    with pytest.raises(ValueError, match="holds a Eager, but `halting='act'` would reload as AdaptiveComputationTime"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_a_registration_that_would_change_other_models_is_refused(example):
    with pytest.raises(ValueError, match="`transition='ffn'` is FeedForward already"):
        ut.register_transition("ffn", Pooling)
    with pytest.raises(TypeError, match="must be a subclass of HaltingRule"):
        ut.register_halting_rule("pooling", Pooling)
    with pytest.raises(ValueError, match="The config has a `dropout` already"):
        ut.register_transition("other", type("Other", (Pooling,), {"settings": {"dropout": 0}}))
    with pytest.warns(UserWarning, match="`window` has no effect unless `transition` is 'pooling'"):
        ut.UniversalTransformerConfig(window=4)


def test_no_built_in_is_shadowed_and_no_setting_of_generate(example):
    with pytest.raises(ValueError, match="`halting='confidence'` is Confidence already"):
        ut.register_halting_rule("confidence", type("Confidence", (ut.HaltingRule,), {}))
    with pytest.raises(ValueError, match="The generation config has a `temperature` already"):
        ut.register_transition("other", type("Other", (Pooling,), {"settings": {"temperature": 1}}))


class EveryKindOfTensor(ut.PositionEmbedding):
    settings = {"steepness": 1.0}

    def __init__(self, config, causal):
        super().__init__(config, causal)
        self.learned, self.plain = nn.Parameter(torch.full((1,), 0.25)), torch.ones(1) * config.steepness
        self.register_buffer("unsaved", torch.ones(1) * 0.5, persistent=False)
        self.unit = nn.Linear(1, 1)
        nn.init.constant_(self.unit.bias, -3)

    def values(self):
        return torch.cat((self.learned, self.plain, self.unsaved, self.unit.bias)).tolist()


def test_a_part_keeps_what_its_init_makes_unless_a_checkpoint_has_it(example, tmp_path):
    def part(model):
        return model.model.decoder.recurrence.coordinates.positions

    ut.register_position_embedding("kinds", EveryKindOfTensor)
    built = AutoModelForCausalLM.from_config(tiny.config(position_embedding="kinds"))
    assert part(built).values() == [0.25, 1, 0.5, -3]
    part(built).learned.data += 1
    part(built).unit.bias.data += 1
    built.init_weights()
    built.save_pretrained(tmp_path / "own")
    assert part(AutoModelForCausalLM.from_pretrained(tmp_path / "own")).values() == [1.25, 1, 0.5, -2]

    tiny.model(ut.UniversalTransformerForCausalLM).save_pretrained(tmp_path / "stock")
    swapped = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", position_embedding="kinds", steepness=4.0)
    assert part(swapped).values() == [0.25, 4, 0.5, -3]
    with pytest.warns(UserWarning, match="`stepness` is not a config field"):
        tiny.config(position_embedding="kinds", stepness=2)


@pytest.mark.parametrize(
    ("field", "wrong"),
    [("halts", lambda x: x[:, :1].sigmoid()), ("weight", lambda x: x[:, 0]), ("cost", lambda x: 3)],
)
def test_a_verdict_of_the_wrong_form_is_refused(example, field, wrong):
    class Careless(ut.HaltingRule):
        def forward(self, step, memory):
            return ut.Verdict(False)._replace(**{field: wrong(step.state)})

    ut.register_halting_rule("careless", Careless)
    with pytest.raises(ValueError, match=rf"Careless's `{field}` must be a .*tensor of shape \(15, 1\)"):
        tiny.model(halting="careless")(**tiny.batch())


def test_a_decoders_transition_cannot_look_ahead(example):
    class Peeking(ut.Transition):
        def forward(self, x, neighbours):
            return neighbours.slide(x, lambda rows: rows[:, 1:], before=0, after=1)

    ut.register_transition("peeking", Peeking)
    tiny.model(ut.UniversalTransformerEncoderModel, transition="peeking")(**tiny.inputs())
    with pytest.raises(ValueError, match="`after` must be 0"):
        tiny.model(transition="peeking")(**tiny.batch())


@pytest.fixture
def attention_calls(monkeypatch):
    calls = []

    def plain(module, query, key, value, attention_mask, scaling, **kwargs):
        calls.append(module)
        scores = query @ key.transpose(2, 3) * scaling + (0 if attention_mask is None else attention_mask)
        return (scores.softmax(-1) @ value).transpose(1, 2), None

    monkeypatch.setattr(AttentionInterface, "_global_mapping", dict(AttentionInterface._global_mapping))
    AttentionInterface.register("plain", plain)
    return calls


@pytest.mark.parametrize("head", [ut.UniversalTransformerForSeq2SeqLM, ut.UniversalTransformerForCausalLM])
@pytest.mark.parametrize("settings", [{"halting": "none"}, {}, {"position_embedding": "relative"}])
@pytest.mark.parametrize("lengths", [(7, 3, 5), (6, 6)])
def test_a_registered_attention_function_is_called(attention_calls, head, settings, lengths):
    inputs = tiny.inputs(lengths)
    inputs["labels"] = inputs["input_ids"]
    expected = tiny.model(head, **settings)(**inputs).logits
    close(tiny.model(head, **settings, attn_implementation="eager")(**inputs).logits, expected)
    assert not attention_calls
    model = tiny.model(head, **settings, attn_implementation="plain")
    close(model(**inputs).logits, expected)
    assert set(attention_calls) == {module for name, module in model.named_modules() if name.endswith("_attn")}


def test_attention_that_cannot_serve_is_refused_by_name(attention_calls, tmp_path):
    model = tiny.model(ut.UniversalTransformerForCausalLM)
    model.set_attn_implementation("plain")
    with pytest.raises(ValueError, match="`attn_implementation='plain'` returns no weights"):
        model(**tiny.inputs(), output_attentions=True)
    model.save_pretrained(tmp_path)
    for name in ("flash_attention_2", "flex_attention"):
        with pytest.raises(ValueError, match=f"`attn_implementation='{name}'` cannot take the masks"):
            AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation=name)
