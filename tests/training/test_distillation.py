"""`distill` on tiny random sources. `real/test_distill.py` has a real one."""

import random

import pytest
import torch
import torch.nn.functional as F
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast, pipeline

from tests import tiny
from tests.cli.conftest import command  # noqa: F401
from tests.convert.sources import save
from tests.processes import torchrun
from transformers_ut.inference.budget import Budget
from transformers_ut.inference.metrics import entity_scores, label_scores
from transformers_ut.training import distill, generate, load_model, teaching
from transformers_ut.training.distillation import DistillJob

TAGS, CLASSES = ["O", "B-PER", "I-PER"], ["no", "yes"]
QUICK = {"max_drop": 0.2, "learning_rate": 1e-3, "max_steps": 100}


def texts(number, seed=0):
    draw = random.Random(seed)
    return [" ".join(draw.choices("abcdefghijklmnopqrstu", k=draw.randint(3, 8))) for _ in range(number)]


def source(folder, architecture, names, scale=0.3, **settings):
    """Its answers are sure and varied, and each layer changes them only in part, as in a trained model."""
    model = save(folder, architecture, id2label=dict(enumerate(names)), **settings)
    inputs = tiny.tokenizer()(texts(50), padding=True, return_tensors="pt", return_token_type_ids=False)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            weight.mul_(scale if "layer" in name and weight.dim() == 2 else 1)
        logits = model(**inputs).logits
        logits = logits if logits.dim() == 2 else logits[inputs.attention_mask == 1]
        scale = 4 / logits.std(0).mean()
        model.classifier.weight.mul_(scale)
        model.classifier.bias.sub_(logits.mean(0)).mul_(scale)
    model.save_pretrained(folder)
    return model


def answers_of(model, lines):
    logits = (model(torch.tensor([tiny.tokenizer()(line).input_ids])).logits[0] for line in lines)
    named = model.config.id2label
    return [named[int(x.argmax())] if x.dim() == 1 else [named[int(n)] for n in x[:-1].argmax(-1)] for x in logits]


@pytest.mark.parametrize(("family", "shape"), [("Bert", {}), ("Albert", {"embedding_size": 16})])
def test_the_command_makes_a_tagger_that_answers_as_its_source(family, shape, tmp_path, command):  # noqa: F811
    teacher = source(tmp_path / "source", f"{family}ForTokenClassification", TAGS, **shape)
    (tmp_path / "texts.txt").write_text("\n".join([*texts(200), ""]) + "\n")
    flags = [word for name, value in QUICK.items() for word in (f"--{name}", value)]
    run = command(
        "distill", tmp_path / "source", "--data", tmp_path / "texts.txt", "--output", tmp_path / "out", *flags
    )
    assert run.status == 0, run.err
    results = {name: float(value) for name, value in map(str.split, run.out.splitlines())}
    assert results["source_score"] == 1 and results["entity_f1"] >= 0.8
    assert "by agreement with the source" in run.err and "times the source's speed" in run.err

    model, tokenizer = load_model(tmp_path / "out")
    unseen = texts(100, seed=1)
    found = [line.split() for line in generate(model, tokenizer, unseen)]
    assert entity_scores(found, answers_of(teacher, unseen))["entity_f1"] > 0.7
    taught = load_model(tmp_path / "out/checkpoints/checkpoint-100")[0]
    assert taught.config.num_encoder_steps == {"Bert": 3, "Albert": 2}[family]
    assert model.config.attention_dropout == teacher.config.attention_probs_dropout_prob
    assert "against the source's own answers" in (card := (tmp_path / "out/README.md").read_text())
    assert str(tmp_path) not in card + (tmp_path / "out/config.json").read_text()


def test_labels_count_from_the_sources_score(tmp_path, command):  # noqa: F811
    teacher, lines = source(tmp_path / "source", "DistilBertForSequenceClassification", CLASSES), texts(240)
    labels = answers_of(teacher, lines)
    labels[::4] = [CLASSES[label == "no"] for label in labels[::4]]
    for name, rows in (("train", slice(160)), ("validation", slice(160, None))):
        (tmp_path / f"{name}.csv").write_text(
            "\n".join(["text,label", *map("{},{}".format, lines[rows], labels[rows])])
        )
    files = [
        "--data",
        tmp_path / "train.csv",
        "--validation",
        tmp_path / "validation.csv",
        "--output",
        tmp_path / "out",
    ]
    run = command("distill", tmp_path / "source", *files, "--max-drop", 0.2, "--max-steps", 5)
    assert run.status == 0, run.err
    results = {name: float(value) for name, value in map(str.split, run.out.splitlines())}
    assert results["source_score"] == 0.75 and results["accuracy"] >= 0.55
    assert pipeline("text-classification", str(tmp_path / "out"))("a b")[0]["label"] in CLASSES


def test_pairs_reach_the_teacher_as_pairs(tmp_path, command, monkeypatch):  # noqa: F811
    source(tmp_path / "source", "BertForSequenceClassification", CLASSES)
    tokenizer = tiny.tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"])
    form = processors.TemplateProcessing("$A </s>", "$A </s> $B:1 </s>:1", special_tokens=[("</s>", 1)])
    tokenizer.backend_tokenizer.post_processor = form
    tokenizer.save_pretrained(tmp_path / "source")
    (data := tmp_path / "pairs.csv").write_text(
        "\n".join(["premise,hypothesis", *map("{},{}".format, texts(80), texts(80, 1))])
    )
    types, one_pass = [], teaching.DistillationTrainer.one_pass

    def watched(self, model, inputs, **kwargs):
        types.append(inputs["token_type_ids"].any(1).all())
        return one_pass(self, model, inputs, **kwargs)

    monkeypatch.setattr(teaching.DistillationTrainer, "one_pass", watched)
    flags = ["--output", tmp_path / "out", "--max-drop", 0.4, "--max-steps", 2]
    run = command("distill", tmp_path / "source", "--data", data, *flags)
    assert run.status == 0, run.err
    assert types and all(types)


def rows_of(form, lines):
    return [form.format(number, line) for number, line in enumerate(lines)]


@pytest.mark.parametrize(
    ("kind", "name", "lines"),
    [
        ("Token", "ids.csv", ["id,text", *rows_of("{},{}", texts(80))]),
        ("Token", "outside.conll", [f"{line} ".replace(" ", " O\n") for line in texts(80)]),
        ("Token", "long.txt", [*texts(60), *(f"{line} " * 8 for line in texts(20, 1))]),
        ("Sequence", "part.csv", ["text,label", "a b,yes", "c d,no", *rows_of("{1},", texts(78))]),
        ("Sequence", "dummy.csv", ["text,label", *rows_of("{1},no", texts(80))]),
    ],
)
def test_all_texts_are_taken_from_a_file_without_true_labels(kind, name, lines, tmp_path, command):  # noqa: F811
    source(tmp_path / "source", f"BertFor{kind}Classification", TAGS if kind == "Token" else CLASSES)
    (tmp_path / "source/LICENSE").write_text("Some terms")
    (tmp_path / name).write_text("\n".join(lines))
    flags = ["--max-drop", 0.6, "--max-steps", 1, "--halting", "none", "--num-encoder-steps", 2]
    run = command("distill", tmp_path / "source", "--data", tmp_path / name, "--output", tmp_path / "out", *flags)
    assert run.status == 0, run.err
    assert "Read 80 rows" in run.err and "by agreement with the source" in run.err
    assert ("too long for the source" in run.err) == ("Cut " in run.err) == (name == "long.txt")
    assert load_model(tmp_path / "out")[0].config.num_encoder_steps == 2
    assert (tmp_path / "out/LICENSE").read_text() == "Some terms"


def test_by_default_a_model_that_training_has_spoilt_is_refused_with_its_true_loss(tmp_path, monkeypatch):
    source(tmp_path / "source", "BertForTokenClassification", TAGS)
    monkeypatch.setattr("transformers_ut.training.distillation.evaluate", lambda *_, **__: {"entity_f1": 0.93})
    rows = Dataset.from_dict({"words": list(map(str.split, texts(280)))})
    with pytest.raises(ValueError, match=r"Even the best setting loses 0\.07,"):
        distill(tmp_path / "source", rows, tmp_path / "out", max_steps=1)


def test_by_default_the_threshold_stays_as_high_as_in_training(tmp_path):
    source(tmp_path / "source", "BertForSequenceClassification", CLASSES)
    results = distill(tmp_path / "source", Dataset.from_dict({"source": texts(600)}), tmp_path / "out", max_steps=20)
    config = load_model(tmp_path / "out")[0].config
    assert results["f1"] >= 0.95 and (config.halting == "none" or config.halting_threshold >= 0.99)


def test_a_tagger_is_saved_halfway_back_to_its_source(tmp_path):
    teacher = source(tmp_path / "source", "BertForTokenClassification", TAGS)
    rows = Dataset.from_dict({"words": list(map(str.split, texts(200)))})
    distill(tmp_path / "source", rows, tmp_path / "out", **QUICK | {"max_steps": 5})
    saved, taught = (load_model(tmp_path / name)[0] for name in ("out", "out/checkpoints/checkpoint-5"))
    found, far = (model.model.encoder.recurrence.layers[0].transition.fc1.weight for model in (saved, taught))
    start = teacher.bert.encoder.layer[0].intermediate.dense.weight
    assert (far - start).abs().max() > 1e-3
    tiny.close(found, (start + far) / 2)
    assert torch.equal(saved.classifier.weight, taught.classifier.weight)


def test_a_lost_rare_class_is_no_agreement(tmp_path):
    source(tmp_path / "source", "BertForSequenceClassification", CLASSES)
    job = DistillJob(str(tmp_path / "source"), [Dataset.from_dict({"source": texts(500)})], tmp_path, 0.03, {})
    job.budget.baseline = 1.0
    with pytest.raises(ValueError, match="Even the best setting loses"):
        job.budget.allows([label_scores(["no"] * 99 + ["yes"], ["no"] * 98 + ["yes"] * 2)])


@pytest.mark.slow
def test_two_processes_distill_a_source_that_is_not_converted(tmp_path):
    source(tmp_path / "source", "BertForTokenClassification", TAGS)
    (tmp_path / "texts.txt").write_text("\n".join(texts(80)))
    flags = ["--output", tmp_path / "out", "--max-drop", 0.4, "--max-steps", 3]
    torchrun("transformers_ut.cli", "distill", tmp_path / "source", "--data", tmp_path / "texts.txt", *flags)
    assert load_model(tmp_path / "out")[0].config.num_blocks == 3


def test_a_cut_model_holds_only_its_layers_and_learns(tmp_path):
    teacher, unseen = source(tmp_path / "source", "BertForTokenClassification", TAGS), texts(100, seed=1)
    rows, wanted = Dataset.from_dict({"words": list(map(str.split, texts(200)))}), answers_of(teacher, unseen)
    distill(
        tmp_path / "source", rows, tmp_path / "out", **QUICK | {"max_drop": 0.5}, halting="none", num_encoder_steps=1
    )
    model, _ = load_model(tmp_path / "out")
    del teacher.bert.encoder.layer[1:]
    untaught, taught = (entity_scores(answers_of(each, unseen), wanted)["entity_f1"] for each in (teacher, model))
    assert len(model.model.encoder.recurrence.layers) == 1 and taught > untaught + 0.05


def test_a_refused_calibration_keeps_the_training(tmp_path, monkeypatch):
    source(tmp_path / "source", "BertForTokenClassification", TAGS, scale=0.5)
    call = tmp_path / "source", Dataset.from_dict({"words": list(map(str.split, texts(240)))}), tmp_path / "out"
    cut = QUICK | {"halting": "none", "num_encoder_steps": 1, "max_steps": 1}
    with pytest.raises(ValueError, match=r"Even the best setting loses .* the training is kept"):
        distill(*call, **cut | {"max_drop": 0.05})
    assert not (tmp_path / "out/model.safetensors").exists()
    monkeypatch.setattr(teaching.DistillationTrainer, "training_step", None)
    assert distill(*call, **cut | {"max_drop": 0.45})["entity_f1"] >= 0.55


@pytest.mark.parametrize(
    ("architecture", "saved", "given", "message"),
    [
        ("BertForSequenceClassification", {"num_labels": 1}, {}, "one score, as a reranker does"),
        ("BertForSequenceClassification", {"problem_type": "multi_label_classification"}, {}, "each of several labels"),
        ("BertForMaskedLM", {}, {}, "no head that gives"),
        ("LlamaForCausalLM", {}, {}, "its model type is 'llama'"),
        ("BertForSequenceClassification", {}, {"max_drop": 0.01}, "cannot show a drop of 0.01, which takes 300"),
        ("BertForSequenceClassification", {}, {"max_drop": 1}, "0.01 is one point"),
        ("BertForSequenceClassification", {}, {"hidden_size": 8}, "`hidden_size` cannot be set"),
        ("BertForSequenceClassification", {}, {"halting": "act"}, "must be 'confidence'"),
        ("BertForSequenceClassification", {}, {"num_encoder_steps": 4}, "at most the source's 3"),
        (
            "BertForSequenceClassification",
            {},
            {"halting": "none", "num_encoder_steps": 2, "halting_patience": 3},
            "has no effect",
        ),
        ("BertForSequenceClassification", {}, {"eval_steps": 3}, "`eval_steps` does not apply"),
        ("BertForSequenceClassification", {}, {"halting": "none"}, "needs its depth"),
        ("BertForTokenClassification", {}, {}, "the column 'words'"),
    ],
)
def test_a_mistake_is_named_before_training(architecture, saved, given, message, tmp_path):
    save(tmp_path / "source", architecture, **saved)
    with pytest.raises(ValueError, match=message):
        distill(tmp_path / "source", Dataset.from_dict({"source": texts(100)}), tmp_path / "out", **QUICK | given)
    assert not (tmp_path / "out").exists()


def test_labels_that_the_source_lacks_are_refused(tmp_path):
    save(tmp_path / "source", "BertForSequenceClassification", id2label=dict(enumerate(CLASSES)))
    with pytest.raises(ValueError, match=r"has the labels .*maybe"):
        distill(tmp_path / "source", Dataset.from_dict({"source": ["a"], "label": ["maybe"]}), tmp_path / "out")


def test_later_pieces_follow_their_word_and_punctuation_keeps_its_own_answer():
    pieces = ["[UNK]", "[CLS]", "[SEP]", "Mar", "##t", "##a", ".", "東", "##京"]
    core = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    row = teaching._pieces(PreTrainedTokenizerFast(tokenizer_object=core), "Marta. 東京")
    assert row["input_ids"] == [1, 3, 4, 5, 6, 7, 8, 2]
    given = torch.rand(1, 9, 3, generator=torch.Generator().manual_seed(0)).softmax(-1)
    wanted = teaching.targets(given, F.pad(torch.tensor([row["labels"]]), (0, 1), value=-100), TAGS)[0]
    inside, outside = [given[0, 1, 0], 0, given[0, 1, 1:].sum()], [1, 0, 0]
    expected = [outside, given[0, 1].tolist(), inside, inside, *given[0, 4:7].tolist(), outside, [0, 0, 0]]
    tiny.close(wanted, torch.tensor(expected))


@pytest.mark.parametrize(("baseline", "allowed"), [(None, [0, 1, 1]), (0.92, [0, 0, 1]), (0.8, [1, 1, 1])])
def test_the_drop_counts_from_a_baseline(baseline, allowed):
    assert Budget(0.03, "accuracy", None, baseline).allows([{"accuracy": x} for x in (0.8, 0.88, 0.9)]) == allowed
