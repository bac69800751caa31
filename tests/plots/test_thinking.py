import numpy as np
import pytest
import torch
from transformers import GenerationConfig

import transformers_ut as ut
from tests import tiny
from tests.plots.helpers import bars, heat_maps, page_data, saved, svg_texts, word_tokenizer
from transformers_ut.plots import plot_thinking

TEXT = "a b c d e"
TOKENIZER = tiny.tokenizer()
IDS = TOKENIZER(TEXT, return_tensors="pt").input_ids
TOKENS = [*"abcde", "</s>"]


def teacher_forced(model, settings, **options):
    written = model.generate(IDS, **settings, **options)[:1]
    output = model(IDS, decoder_input_ids=written[:, :-1], output_attentions=True, **settings)
    return TOKENIZER.convert_ids_to_tokens(written[0, 1:].tolist()), output


@pytest.mark.parametrize("settings", [{}, {"halting_threshold": 0.6}, {"num_encoder_steps": 2, "num_decoder_steps": 9}])
@pytest.mark.parametrize("beams", [1, 3])
def test_bars_are_the_steps_of_both_stacks(settings, beams):
    model = tiny.model()
    written, output = teacher_forced(model, settings, max_new_tokens=4, num_beams=beams)
    tokens, steps = bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=4, num_beams=beams, **settings))
    assert tokens == TOKENS + written
    assert steps == output.encoder_ponder_steps[0].tolist() + output.decoder_ponder_steps[0].tolist()
    assert len(set(steps)) > 1


def test_settings_in_a_generation_config_count():
    model = tiny.model()
    usual = bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=3))
    expected = bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=3, halting_threshold=0.3))
    given = GenerationConfig(max_new_tokens=3, halting_threshold=0.3)
    assert bars(plot_thinking(model, TOKENIZER, TEXT, generation_config=given)) == expected != usual
    model.generation_config.max_new_tokens, model.generation_config.halting_threshold = 3, 0.3
    assert bars(plot_thinking(model, TOKENIZER, TEXT)) == expected


def test_the_filler_after_the_best_of_several_outputs_is_left_out():
    model = tiny.model()
    options = {"max_new_tokens": 5, "num_beams": 3, "length_penalty": 0.0}
    options["eos_token_id"] = int(model.generate(IDS, max_new_tokens=1)[0, 1])
    several = bars(plot_thinking(model, TOKENIZER, TEXT, num_return_sequences=3, **options))
    assert several == bars(plot_thinking(model, TOKENIZER, TEXT, **options))
    assert len(several[0]) == len(TOKENS) + 1


@pytest.mark.parametrize("layers", [1, 2])
def test_heat_maps_are_the_weights_of_each_step_layer_and_head(layers):
    model = tiny.model(layers_per_step=layers, num_encoder_steps=30)
    _, output = teacher_forced(model, {}, max_new_tokens=3)
    entries = output.encoder_attentions + output.cross_attentions + output.decoder_attentions
    expected = [head.detach().numpy() for entry in entries if entry.any() for head in entry[0]]
    assert len(expected) < 2 * len(entries)  # Steps that nobody ran are not drawn.
    drawn = heat_maps(plot_thinking(model, TOKENIZER, TEXT, kind="attention", max_new_tokens=3))
    for shown, weights in zip(drawn, expected, strict=True):
        np.testing.assert_allclose(shown.data, weights, atol=1e-5)
        assert shown.mask.all(1).tolist() == (weights.sum(1) == 0).tolist()


@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (ut.UniversalTransformerEncoderModel, {}),
        (ut.UniversalTransformerForSequenceClassification, {}),
        (ut.UniversalTransformerForTokenClassification, {"halting": "none"}),
        (ut.UniversalTransformerForTokenClassification, {"halting": "input_length", "self_attention": False}),
    ],
)
def test_encoder_heads(head, settings):
    model = tiny.model(head, **settings)
    output = model(IDS, halting_threshold=0.8, output_attentions=True)
    assert bars(plot_thinking(model, TOKENIZER, TEXT, halting_threshold=0.8)) == (
        TOKENS,
        output.ponder_steps[0].tolist(),
    )
    first, *_ = heat_maps(plot_thinking(model, TOKENIZER, TEXT, kind="attention"))
    np.testing.assert_allclose(first, output.attentions[0][0, 0].detach(), atol=1e-5)


def test_the_attention_of_a_prelude_is_not_taken_for_a_step():
    model = tiny.model(ut.UniversalTransformerEncoderModel, num_prelude_layers=1, halting="none")
    first, *_ = heat_maps(plot_thinking(model, TOKENIZER, TEXT, kind="attention"))
    np.testing.assert_allclose(first, model(IDS, output_attentions=True).attentions[1][0, 0].detach(), atol=1e-5)


def test_a_classifier_names_its_class(tmp_path):
    model = tiny.model(ut.UniversalTransformerForSequenceClassification, id2label={0: "no", 1: "yes", 2: "maybe"})
    data = page_data(saved(plot_thinking(model, TOKENIZER, TEXT), tmp_path / "page.html"))
    assert data["answer"] == model.config.id2label[int(model(IDS).logits.argmax())]


def test_a_tagger_shows_the_tag_of_each_word(tmp_path):
    model = tiny.model(ut.UniversalTransformerForTokenClassification, id2label={0: "O", 1: "<b>", 2: "$x$"})
    tags = [model.config.id2label[best] for best in model(IDS).logits[0, :-1].argmax(-1).tolist()]
    picture = plot_thinking(model, TOKENIZER, TEXT)
    assert page_data(saved(picture, tmp_path / "page.html"))["sides"][0]["tags"] == [*tags, ""]
    assert [
        text for text in svg_texts(saved(picture, tmp_path / "a.svg")) if text in model.config.id2label.values()
    ] == tags


@pytest.mark.filterwarnings("error")
def test_missing_glyphs_get_one_hint_and_only_in_a_png(tmp_path, caplog):
    words = ["\U00020000\U00020001", "\U00020002"]  # Chinese, and too rare for most fonts
    picture = plot_thinking(tiny.model(ut.UniversalTransformerEncoderModel), word_tokenizer(words), " ".join(words))
    picture.save(tmp_path / "a.svg")
    assert not caplog.records
    picture.save(tmp_path / "a.png")
    assert len(caplog.records) == 1 and "Noto Sans CJK" in caplog.text


def test_a_language_model_continues_the_text_without_its_end_token():
    model = tiny.model(ut.UniversalTransformerForCausalLM)
    whole = model.generate(IDS[:, :-1], max_new_tokens=3)
    tokens, steps = TOKENIZER.convert_ids_to_tokens(whole[0].tolist()), model(whole).ponder_steps[0].tolist()
    assert bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=3)) == (tokens, steps)
    assert bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=0)) == (tokens[:5], steps[:5])


def test_dropout_is_off_and_every_module_keeps_its_mode():
    model = tiny.model(dropout=0.5)
    expected = bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=3))
    model.train().model.encoder.eval()
    modes = [module.training for module in model.modules()]
    assert bars(plot_thinking(model, TOKENIZER, TEXT, max_new_tokens=3)) == expected
    with pytest.raises(ValueError, match="halting_threshold"):
        plot_thinking(model, TOKENIZER, TEXT, halting_threshold=2)
    assert [module.training for module in model.modules()] == modes


def test_half_precision():
    model = tiny.model().to(torch.bfloat16)
    first, *_ = heat_maps(plot_thinking(model, TOKENIZER, TEXT, kind="attention", max_new_tokens=2))
    np.testing.assert_allclose(first.sum(1), 1, atol=0.02)


@pytest.mark.slow
def test_a_long_text_wraps_and_its_attention_is_refused(tmp_path):
    model = tiny.model(ut.UniversalTransformerEncoderModel, num_encoder_steps=50)
    picture = plot_thinking(model, TOKENIZER, "a " * 300)
    assert len(bars(picture)[0]) == 301
    assert picture.figure.get_figwidth() < 11
    with pytest.raises(ValueError, match="over 8,000,000 weights"):
        picture.save(tmp_path / "page.html")
    assert not list(tmp_path.iterdir())
    with pytest.raises(ValueError, match=r"inches.*\.html"):
        plot_thinking(model, TOKENIZER, "a " * 250, kind="attention")


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"kind": "heat"}, "`kind` must be"),
        ({"text": ""}, "empty"),
        ({"text": ["a"]}, "one string"),
        ({"text": "a\udcff"}, "UTF-8"),
        ({"text": "a " * 2000}, "2,001 tokens"),
        ({"tokenizer": None}, "`tokenizer` must be"),
        ({"model": torch.nn.Linear(1, 1)}, "Only a Universal Transformer"),
        ({"model": tiny.model(ut.UniversalTransformerModel)}, "AutoModelForSeq2SeqLM"),
        ({"model": tiny.model(vocab_size=5)}, "`vocab_size` is 5"),
        ({"model": tiny.model(ut.UniversalTransformerEncoderModel), "num_beams": 2}, "`num_beams` does not apply"),
        ({"model": tiny.model(ut.UniversalTransformerForCausalLM), "num_encoder_steps": 2}, "does not apply"),
        ({"num_decoder_steps": 0}, "`num_decoder_steps` must be"),
        ({"num_beems": 2}, "num_beems"),
    ],
)
def test_bad_input_is_refused_in_one_line(changes, cause):
    with pytest.raises(ValueError, match=cause) as error:
        plot_thinking(**{"model": tiny.model(), "tokenizer": TOKENIZER, "text": TEXT, **changes})
    assert "\n" not in str(error.value)
