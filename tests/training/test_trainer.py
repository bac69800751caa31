import json
import shutil
import signal

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from transformers import TrainerCallback, pipeline
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from transformers_ut.inference.heads import HEADS
from transformers_ut.training import generate, load_model, train

from .conftest import TINY, WORDS, pairs


class Killed(BaseException):
    pass


class At(TrainerCallback):
    """Does something before one update, and notes the updates that were made."""

    def __init__(self, step=None, action=None):
        self.step, self.action, self.steps = step, action, []

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()
        self.steps.append(state.global_step + 1)


def kill():
    raise Killed


def run(folder, *callbacks, rows=WORDS, **settings):
    defaults = {**TINY, "per_device_train_batch_size": 1, "ponder_warmup_steps": 10, "eval_strategy": "no"}
    return train(pairs(rows), folder, callbacks=callbacks, **defaults | settings)


def weights(folder):
    return load_file(folder / "model.safetensors")


def config(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    run(folder)
    return weights(folder)


def test_the_model_learns_and_opens_in_the_pipeline(trained):
    folder, results = trained
    assert (results["rows"], results["exact_match"]) == (4, 1)
    assert pipeline("text2text-generation", model=str(folder))("eleven") == [{"generated_text": "11"}]
    assert config(folder)["use_cache"]
    generation = json.loads((folder / "generation_config.json").read_text())
    assert (generation["use_cache"], generation["max_new_tokens"], generation.get("max_length")) == (True, 6, None)


def test_the_card_has_the_results_and_no_rows(trained):
    card = ModelCard.load(trained[0] / "README.md")
    scores = {result.metric_type: result.metric_value for result in card.data.eval_results}
    assert scores["exact_match"] == 1
    assert scores["encoder_ponder_steps"] == round(trained[1]["encoder_ponder_steps"], 4)
    assert "| exact match | 1.000 |" in card.text and trained[1]["bleu_signature"] in card.text
    assert "eleven" not in card.content and str(trained[0]) not in card.content


def test_names_stay_text_in_the_card(tmp_path):
    name = "<b>`a` [x](y): {{z}} ```"
    run(tmp_path / name, project="```\n<b>")
    card = ModelCard.load(tmp_path / name / "README.md")
    page = MarkdownIt().render(card.text)
    assert card.data.model_name == name
    assert "<h1><code>&lt;b&gt;`a` [x](y): {{z}} ```</code></h1>" in page and "<b>" not in page


def test_ctrl_c_saves_and_the_same_call_resumes(tmp_path, unbroken):
    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, At(1, lambda: signal.raise_signal(signal.SIGINT)))
    assert signal.getsignal(signal.SIGINT) is handler
    with pytest.raises(ValueError, match="has not finished"):
        load_model(tmp_path)
    with pytest.raises(ValueError, match="differs in `learning_rate`"):
        run(tmp_path, learning_rate=0.5)
    with pytest.raises(ValueError, match="differs in the training data"):
        run(tmp_path, rows=WORDS | {"six": "6"})

    run(tmp_path, watcher := At())
    assert watcher.steps == [3, 4]
    torch.testing.assert_close(weights(tmp_path), unbroken, rtol=0, atol=0)
    assert config(tmp_path)["ponder_weight"] == config(tmp_path / "checkpoints/checkpoint-4")["ponder_weight"] > 0


@pytest.mark.slow
def test_a_half_written_checkpoint_is_passed_over(tmp_path, unbroken):
    with pytest.raises(Killed):
        run(tmp_path, At(1, kill), save_steps=1)
    half = shutil.copytree(tmp_path / "checkpoints/checkpoint-1", tmp_path / "checkpoints/checkpoint-2")
    (half / "trainer_state.json").write_text('{"global_')
    run(tmp_path, watcher := At(), save_steps=1)
    assert watcher.steps == [2, 3, 4]
    torch.testing.assert_close(weights(tmp_path), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_a_kill_after_the_last_step_takes_no_further_one(tmp_path, unbroken):
    class AtEnd(TrainerCallback):
        def on_train_end(self, *args, **kwargs):
            kill()

    with pytest.raises(Killed):
        run(tmp_path, AtEnd())
    run(tmp_path, watcher := At())
    assert watcher.steps == []
    torch.testing.assert_close(weights(tmp_path), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_a_finished_model_stays_until_its_successor_is_whole(tmp_path, trained):
    folder = shutil.copytree(trained[0], tmp_path / "model")
    with pytest.raises(ValueError, match="already holds a model"):
        run(folder)
    with pytest.raises(Killed):
        run(folder, At(2, kill), overwrite=True, save_steps=1)
    torch.testing.assert_close(weights(folder), weights(trained[0]))
    run(folder, watcher := At(), overwrite=True, save_steps=1)
    assert (watcher.steps, config(folder)["hidden_size"]) == ([3, 4], 16)


def test_a_folder_of_other_files_is_left_alone(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ValueError, match="is not empty"):
        run(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_fine_tuning_starts_from_the_weights(tmp_path, trained, caplog):
    caplog.set_level("INFO", "transformers_ut")
    options = {"start_from": trained[0], "max_steps": 1, "learning_rate": 0, "validation": pairs({"one": "1"})}
    train(pairs({"six": "6", "eleven": "11"}), tmp_path / "a", num_decoder_steps=5, max_source_length=5, **options)
    old, new = weights(trained[0]), weights(tmp_path / "a")
    torch.testing.assert_close({name: weight[: len(old[name])] for name, weight in new.items()}, old)
    assert config(tmp_path / "a")["num_decoder_steps"] == 5
    assert "Added 4 tokens" in caplog.text and "Cut 1 training row" in caplog.text
    with pytest.raises(ValueError, match="do not fit its config with the given `hidden_size`"):
        train(pairs(), tmp_path / "b", hidden_size=8, **options)


@pytest.mark.slow
def test_a_pretrained_tokenizer_keeps_its_ids(tmp_path, loaded):
    tokenizer = loaded[1]
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    run(tmp_path / "model", tokenizer=tmp_path / "tokenizer")
    saved = config(tmp_path / "model")
    assert saved["pad_token_id"] == saved["decoder_start_token_id"] == saved["vocab_size"] - 1 == len(tokenizer) - 1


@pytest.mark.slow
def test_integrations_get_the_ponder_values(tmp_path, monkeypatch):
    class Board(TrainerCallback):
        names = set()

        def on_log(self, args, state, control, logs, **kwargs):
            self.names.update(logs)

    monkeypatch.setitem(INTEGRATION_TO_CALLBACK, "board", Board)
    run(tmp_path, report_to="board", eval_strategy="steps", load_best_model_at_end=True, metric_for_best_model="chrf")
    assert {"encoder_ponder_steps", "decoder_ponder_steps", "ponder_loss", "eval_exact_match"} <= Board.names


def test_dropping_the_last_batch_spares_the_validation_and_must_leave_one(tmp_path):
    settings = {"per_device_train_batch_size": 2, "eval_strategy": "steps", "max_steps": 1}
    assert run(tmp_path, dataloader_drop_last=True, **settings)["rows"] == 1
    with pytest.raises(ValueError, match="made no update"):
        run(tmp_path, dataloader_drop_last=True, per_device_train_batch_size=9, overwrite=True)


@pytest.mark.slow
def test_a_warm_up_with_nothing_to_warm_is_told_of(tmp_path, caplog):
    run(tmp_path, halting="none", max_steps=1)
    assert "`ponder_warmup_steps` has no effect, as `halting` is 'none'" in caplog.text


@pytest.mark.parametrize(
    ("scores", "settings", "kept"),
    [
        ([0.7, 0.8, 0.8, 0.7], {}, 3),
        ([0.8, 0.7, 0.7], {"save_steps": 3, "max_steps": 3}, 1),
        ([0.8, 0.7, 0.7], {"eval_strategy": "epoch"}, 3),
        ([0.8, 0.7], {"load_best_model_at_end": False, "max_steps": 2}, 2),
    ],
)
def test_the_best_model_is_kept(tmp_path, monkeypatch, scores, settings, kept):
    class Weights(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            seen[state.global_step] = model.model.encoder.embed_tokens.weight.detach().clone()

    def evaluate(self, rows, scores=iter([*scores, 0.0]), real=HEADS["seq2seq"].evaluate):  # noqa: B008
        return real(self, rows) | {"exact_match": next(scores), "chrf": 0.0}

    seen = {}
    monkeypatch.setattr(HEADS["seq2seq"], "evaluate", evaluate)
    run(tmp_path, Weights(), **{"eval_strategy": "steps", "eval_steps": 1, "warmup_steps": 0} | settings)
    assert torch.equal(load_model(tmp_path)[0].get_input_embeddings().weight, seen[kept])
    assert (tmp_path / f"checkpoints/checkpoint-{max(seen)}").exists()  # from which a failed upload is retried


def test_a_lucky_exact_match_does_not_beat_a_better_translation():
    merit = HEADS["seq2seq"].merit
    assert merit({"exact_match": 0.004, "chrf": 40}) < merit({"exact_match": 0.002, "chrf": 45})
    assert merit({"exact_match": 0.7, "chrf": 96}) < merit({"exact_match": 0.8, "chrf": 95})
    assert merit({"loss": 2}) < merit({"loss": 1})


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_fine_tuning_learns_to_read_and_write_new_characters(tmp_path, tied):
    run(tmp_path / "old", tie_word_embeddings=tied, hidden_size=32, max_steps=1)
    rows = pairs({"ä": "é1", "ö": "ß"})
    settings = {"max_steps": 40, "learning_rate": 0.01, "dropout": 0}
    train(rows, tmp_path / "new", validation=rows, start_from=tmp_path / "old", **settings)
    model, tokenizer = load_model(tmp_path / "new")
    assert list(generate(model, tokenizer, ["ä", "ö"])) == ["é1", "ß"]
    assert (model.lm_head.weight is model.get_input_embeddings().weight) is tied


def test_a_half_precision_model_is_fine_tuned_in_full(tmp_path, loaded):
    for part in (loaded[0].bfloat16(), loaded[1]):
        part.save_pretrained(tmp_path / "old")
    train(pairs(), tmp_path / "new", start_from=tmp_path / "old", max_steps=1)
    assert {weight.dtype for weight in weights(tmp_path / "new").values()} == {torch.float32}


@pytest.fixture
def bfloat16(monkeypatch):
    """A CPU that has it, and on which it pays for any model."""
    monkeypatch.setattr("transformers_ut.training.settings.cpu_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr("transformers_ut.training.settings._BFLOAT16_WORK", 0)


class Precision(TrainerCallback):
    """Notes the types in which the first layer multiplies, in training."""

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.types = set()
        layer = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
        layer.register_forward_hook(lambda layer, _, output: self.types.add(output.dtype) if layer.training else None)


@pytest.mark.slow
def test_the_chosen_precision_outlasts_a_stop_and_a_given_one_wins(tmp_path, bfloat16, monkeypatch):
    settings = {"use_cpu": True, "max_steps": 2, "save_steps": 1, "eval_strategy": "steps"}
    run(tmp_path / "given", watcher := Precision(), bf16=False, **settings)
    assert watcher.types == {torch.float32}
    with pytest.raises(Killed):
        run(tmp_path / "chosen", watcher, At(1, kill), **settings)
    assert watcher.types == {torch.bfloat16}
    monkeypatch.setattr("transformers_ut.training.settings.cpu_capabilities", dict)
    run(tmp_path / "chosen", watcher, **settings)
    assert watcher.types == {torch.bfloat16} and "bf16: true" in (tmp_path / "chosen/README.md").read_text()
    assert {weight.dtype for weight in weights(tmp_path / "chosen").values()} == {torch.float32}


@pytest.mark.slow
def test_a_regression_keeps_its_digits(tmp_path, bfloat16):
    rows = Dataset.from_dict({"source": ["a", "b"], "label": [1000.25, 1000.75]})
    train(rows, tmp_path, validation=rows, callbacks=[watcher := Precision()], hidden_size=8, max_steps=1, use_cpu=True)
    assert watcher.types == {torch.float32}


def test_a_bug_in_setting_up_keeps_its_type(tmp_path):
    with pytest.raises(KeyError):
        run(tmp_path, type("Broken", (TrainerCallback,), {"on_init_end": lambda *args, **kwargs: {}["bug"]})())
