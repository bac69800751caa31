import pytest
import torch
import torch.nn.functional as F
import transformers
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

import transformers_ut
from tests import reference, tiny
from tests.tiny import close
from transformers_ut import (
    UniversalTransformerForCausalLM,
    UniversalTransformerForSequenceClassification,
    UniversalTransformerForTokenClassification,
    UniversalTransformerModel,
)
from transformers_ut.integrations.remote_code import AUTO_CLASSES


def encoded(model):
    stack = reference.Stack(model, "encoder")
    return [stack(model.get_input_embeddings()(row), torch.arange(len(row))) for row in tiny.rows(7, 3, 5)]


@pytest.mark.parametrize(("auto", "name"), AUTO_CLASSES.items())
def test_each_auto_class_builds_and_opens_its_head(auto, name, tmp_path):
    config, auto = tiny.config(), getattr(transformers, auto)
    model = tiny.scramble(auto.from_config(config), 0).eval()
    assert config.is_encoder_decoder
    model.save_pretrained(tmp_path)
    loaded, report = auto.from_pretrained(tmp_path, output_loading_info=True)
    assert type(model) is type(loaded) is getattr(transformers_ut, name)
    assert not any(report.values())
    close(loaded(**tiny.inputs())[0], model(**tiny.inputs())[0], 1e-5)

    # AutoModel opens the body of any head, with no stack left at random.
    body, report = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    close(body(**tiny.inputs())[0], model.base_model(**tiny.inputs())[0], 1e-5)


@pytest.mark.parametrize("auto", [AutoModelForTextEncoding, AutoModelForSequenceClassification])
def test_an_encoder_head_starts_from_a_seq2seq_checkpoint(auto, tmp_path):
    model = tiny.model()
    model.save_pretrained(tmp_path)
    features = auto.from_pretrained(tmp_path).base_model(**tiny.inputs()).last_hidden_state
    close(features, model(**tiny.batch()).encoder_last_hidden_state, 1e-5)


@pytest.mark.parametrize(
    ("labels", "classes", "problem_type", "measure"),
    [
        (torch.tensor([2, 0, 1]), 3, "single_label_classification", F.cross_entropy),
        (torch.tensor([0.5, -1.0, 2.0]), 1, "regression", lambda logits, labels: F.mse_loss(logits[:, 0], labels)),
        (torch.tensor([[1.0, 0], [1, 1], [0, 0]]), 2, "multi_label_classification", F.binary_cross_entropy_with_logits),
    ],
)
def test_sequence_classification(labels, classes, problem_type, measure):
    model = tiny.model(UniversalTransformerForSequenceClassification, num_labels=classes)
    output, rows = model(**tiny.inputs(), labels=labels), encoded(model)
    logits = model.classifier(torch.stack([row.output.mean(0) for row in rows]))
    assert model.config.problem_type == problem_type
    close(output.logits, logits)
    close(output.loss, measure(logits, labels) + 0.1 * sum(row.cost for row in rows) / 3)


def test_token_classification():
    model = tiny.model(UniversalTransformerForTokenClassification, num_labels=4, label_smoothing=0.2)
    labels = [row % 4 for row in tiny.rows(7, 3, 5, seed=1)]
    labels[0][2:4] = -100
    output, rows = model(**tiny.inputs(), labels=tiny.pad(labels, -100)[0]), encoded(model)
    logits = model.classifier(torch.cat([row.output for row in rows]))
    cost = (5 * rows[0].cost + 3 * rows[1].cost + 5 * rows[2].cost) / 13
    close(output.ponder_loss, cost)
    close(output.loss, F.cross_entropy(logits, torch.cat(labels), label_smoothing=0.2) + 0.1 * cost)


def test_a_class_outside_the_labels_is_refused():
    with pytest.raises(ValueError, match="`labels` holds the id 2, but `num_labels` is 2"):
        tiny.model(UniversalTransformerForSequenceClassification)(**tiny.inputs(), labels=torch.tensor([0, 1, 2]))


def test_a_language_model_does_not_predict_from_or_into_padding():
    model, rows = tiny.model(UniversalTransformerForCausalLM), tiny.rows(7, 3, 5)
    left, right = tiny.pad(rows, side="left"), tiny.pad(rows)
    close(model(*left, labels=tiny.pad(rows, -100, "left")[0]).loss, model(*right, labels=tiny.pad(rows, -100)[0]).loss)


def test_logits_to_keep():
    model, inputs = tiny.model(UniversalTransformerForCausalLM), tiny.inputs(side="left")
    whole = model(**inputs).logits
    close(model(**inputs, logits_to_keep=2).logits, whole[:, -2:])
    close(model(**inputs, logits_to_keep=torch.tensor([4, 6])).logits, whole[:, [4, 6]])


@pytest.mark.parametrize("side", ["left", "right"])
def test_features_from_the_input_alone_do_not_depend_on_padding(side):
    model, inputs = tiny.model(UniversalTransformerModel, decoder_start_token_id=2), tiny.inputs(side=side)
    alone = [model(row[None]).last_hidden_state[0] for row in tiny.rows(7, 3, 5)]
    close(model(**inputs).last_hidden_state[inputs["attention_mask"] == 1], torch.cat(alone))


def test_embeddings_and_encoder_outputs_stand_for_ids():
    model, batch = tiny.model(), tiny.batch()
    expected, embed = model(**batch).loss, model.get_input_embeddings()
    rest = {"attention_mask": batch["attention_mask"], "labels": batch["labels"]}
    target = embed(model.prepare_decoder_input_ids_from_labels(batch["labels"]))
    close(model(inputs_embeds=embed(batch["input_ids"]), decoder_inputs_embeds=target, **rest).loss, expected)
    close(model(encoder_outputs=model.get_encoder()(**tiny.inputs()), **rest).loss, expected)
    close(model(**batch, return_dict=False)[0], expected)


def test_masked_words_are_scored_and_filled_in(tmp_path):
    model = tiny.model(transformers_ut.UniversalTransformerForMaskedLM)
    labels = [row.masked_fill(row % 2 == 0, -100) for row in tiny.rows(7, 3, 5, seed=1)]
    rows, counts = encoded(model), [(row != -100).sum() for row in labels]
    logits = model.lm_head(model.transform(torch.cat([row.output for row in rows])))
    cost = sum(count * row.cost for count, row in zip(counts, rows, strict=True)) / sum(counts)
    loss = model(**tiny.inputs(), labels=tiny.pad(labels, -100)[0]).loss
    close(loss, F.cross_entropy(logits, torch.cat(labels)) + 0.1 * cost)

    model.save_pretrained(tmp_path)
    tiny.tokenizer(mask_token="u").save_pretrained(tmp_path)
    filled = transformers.pipeline("fill-mask", str(tmp_path), device="cpu")(["a u c d", "u e"], batch_size=2, top_k=3)
    for results, ids in zip(filled, ([3, 23, 5, 6, 1], [23, 7, 1]), strict=True):
        best = model(torch.tensor([ids])).logits[0, ids.index(23)].softmax(0).topk(3)
        assert [result["token"] for result in results] == best.indices.tolist()
        close(torch.tensor([result["score"] for result in results]), best.values)


def test_an_answer_is_chosen_among_the_real_tokens_and_one_cut_off_is_left_out():
    model = tiny.model(transformers_ut.UniversalTransformerForQuestionAnswering)
    ends, rows = torch.tensor([[1, 6], [0, 2], [9, 9]]), encoded(model)
    losses = [F.cross_entropy(model.qa_outputs(rows[i].output).T, ends[i]) + 0.1 * rows[i].cost for i in (0, 1)]
    close(model(**tiny.inputs(), start_positions=ends[:, 0], end_positions=ends[:, 1]).loss, sum(losses) / 2)
