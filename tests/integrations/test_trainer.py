"""The stock Trainer and Seq2SeqTrainer, in one process."""

import copy
import signal
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_apply_ac
from transformers import AutoModelForSeq2SeqLM, DataCollatorWithFlattening, Trainer

import transformers_ut as ut
from tests import tiny, trainers
from tests.processes import python
from tests.tiny import close
from tests.trainers import summed_loss, updated
from transformers_ut.model.outputs import CACHE

# For each head: its settings, and a row's labels from its input and target.
HEADS = {
    "seq2seq": (ut.UniversalTransformerForSeq2SeqLM, {}, lambda ids, target: target),
    "smoothed": (ut.UniversalTransformerForSeq2SeqLM, {"label_smoothing": 0.1}, lambda ids, target: target),
    "causal": (ut.UniversalTransformerForCausalLM, {}, lambda ids, target: ids),
    "tokens": (ut.UniversalTransformerForTokenClassification, {}, lambda ids, target: [i % 2 for i in ids]),
    "masked": (ut.UniversalTransformerForMaskedLM, {}, lambda ids, target: [i if i % 2 else -100 for i in ids]),
    "class": (ut.UniversalTransformerForSequenceClassification, {}, lambda ids, target: ids[0] % 2),
    "multi": (ut.UniversalTransformerForSequenceClassification, {}, lambda ids, target: [ids[0] % 2 * 1.0, 1.0]),
    "regression": (ut.UniversalTransformerForSequenceClassification, {"num_labels": 1}, lambda ids, target: ids[0] / 9),
}


def head_trainer(kind, folder, config=None, compute_loss_func=None, side="right", **settings):
    head, head_config, label = HEADS[kind]

    def collate(rows):
        ids, mask = tiny.pad([torch.tensor(row["input_ids"]) for row in rows], side=side)
        labels = [torch.tensor(label(row["input_ids"], row["labels"])) for row in rows]
        padded = tiny.pad(labels, -100, side)[0] if labels[0].dim() else torch.stack(labels)
        batch = {"input_ids": ids, "attention_mask": mask, "labels": padded}
        if model.config.is_encoder_decoder:
            batch["decoder_input_ids"] = model.prepare_decoder_input_ids_from_labels(padded)
        return batch

    model, data = tiny.model(head, **head_config, **config or {}), trainers.pairs()
    return Trainer(
        model, trainers.arguments(folder, **settings), collate, data, data, compute_loss_func=compute_loss_func
    )


@pytest.mark.parametrize("kind", HEADS)
def test_accumulation_is_exact(kind, tmp_path):
    whole = head_trainer(kind, tmp_path, per_device_train_batch_size=8)
    gradients = tiny.gradients(whole.model, whole.model(**whole.data_collator(trainers.pairs())).loss)
    expected = {name: whole.model.get_parameter(name).detach() - 0.5 * value for name, value in gradients.items()}
    split = head_trainer(kind, tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=4)
    for trainer in (whole, split):
        trainer.train()
        close(dict(trainer.model.named_parameters()), expected, 1e-5)


def test_label_smoothing_keeps_the_ponder_cost():
    batch = tiny.batch()
    output = tiny.model(label_smoothing=0.1)(**batch)
    smoothed = F.cross_entropy(output.logits.transpose(1, 2), batch["labels"], label_smoothing=0.1)
    close(output.loss, smoothed + 0.1 * output.ponder_loss)


def test_padding_on_the_left_changes_no_update_and_no_score(tmp_path):
    close(*(updated(head_trainer("causal", tmp_path, side=side)) for side in ("left", "right")), 1e-5)
    left, right = (head_trainer("causal", tmp_path, side=side).evaluate()["eval_loss"] for side in ("left", "right"))
    assert left == pytest.approx(right)


@pytest.mark.parametrize("kind", ["seq2seq", "causal", "tokens", "masked", "class"])
@pytest.mark.parametrize("parts", [1, 4])
@pytest.mark.filterwarnings("error:This loss leaves out")
def test_trainers_label_smoothing_makes_the_models_own_update(kind, parts, tmp_path):
    split = {"per_device_train_batch_size": 8 // parts, "gradient_accumulation_steps": parts}
    weights = updated(head_trainer(kind, tmp_path, label_smoothing_factor=0.1, **split))
    close(weights, updated(head_trainer(kind, tmp_path, {"label_smoothing": 0.1})), 1e-5)
    free = updated(head_trainer(kind, tmp_path, {"label_smoothing": 0.1, "ponder_weight": 0}))
    assert max((weights[name] - free[name]).abs().max() for name in free) > 1e-3


def test_a_subclass_that_changes_the_logits_is_trained_on_those(tmp_path):
    class Cooled(ut.UniversalTransformerForCausalLM):
        def forward(self, input_ids, attention_mask, labels=None, **kwargs):
            output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
            output.logits = output.logits / 100
            return output

    trainer = head_trainer("causal", tmp_path, {"ponder_weight": 0}, label_smoothing_factor=0.1, learning_rate=0)
    trainer.model.__class__ = Cooled
    assert trainer.train().training_loss == pytest.approx(trainer.evaluate()["eval_loss"], abs=1e-5)


def test_seq2seq_trainer_smooths_and_evaluates(tmp_path):
    split = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "predict_with_generate": True}
    trainer = trainers.trainer(tiny.model(), tmp_path, generation_max_length=4, label_smoothing_factor=0.1, **split)
    close(updated(trainer), updated(trainers.trainer(tiny.model(label_smoothing=0.1), tmp_path)), 1e-5)
    batch = trainer.data_collator(trainers.pairs())
    smoothed = F.cross_entropy(
        trainer.model.eval()(**batch).logits.transpose(1, 2), batch["labels"], label_smoothing=0.1
    )
    assert trainer.evaluate()["eval_loss"] == pytest.approx(smoothed.item())


@pytest.mark.parametrize("boundaries", [False, True])
@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_flattened_batch_makes_the_update_of_a_padded_one(boundaries, smoothing, tmp_path):
    collator = DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries, return_seq_idx=boundaries)
    split = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2}
    flat = trainers.causal_trainer(tmp_path, collator=collator, label_smoothing_factor=smoothing, **split)
    close(updated(flat), updated(trainers.causal_trainer(tmp_path, config={"label_smoothing": smoothing})), 1e-5)


def test_reentrant_checkpointing_is_replaced_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="`use_reentrant=False` is used"):
        head_trainer("seq2seq", tmp_path, **trainers.checkpointing(use_reentrant=True)).train()


def test_trainers_smoothing_shifts_a_causal_models_labels(tmp_path):
    trainer = head_trainer("causal", tmp_path, label_smoothing_factor=0.1)
    batch = trainer.data_collator(trainers.pairs())
    logits = trainer.model(batch["input_ids"], batch["attention_mask"]).logits
    expected = F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], label_smoothing=0.1)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(expected.item(), abs=1e-5)
    cost = trainer.model(**batch).ponder_loss
    assert trainer.train().training_loss == pytest.approx((expected + 0.1 * cost).item(), abs=1e-5)


def test_a_loss_scaler_scales_the_ponder_cost_too(tmp_path):
    trainer = head_trainer("tokens", tmp_path, label_smoothing_factor=0.1)
    trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    close(updated(trainer), updated(head_trainer("tokens", tmp_path, {"label_smoothing": 0.1})), 1e-5)


def test_accumulation_is_exact_for_answers(tmp_path):
    rows = [{"input_ids": ids, "start_positions": 1, "end_positions": len(ids) - 1} for ids in trainers.documents()]

    def update(**split):
        model, arguments = (
            tiny.model(ut.UniversalTransformerForQuestionAnswering),
            trainers.arguments(tmp_path, **split),
        )
        return updated(Trainer(model, arguments, train_dataset=rows, processing_class=tiny.tokenizer()))

    close(update(per_device_train_batch_size=2, gradient_accumulation_steps=4), update(), 1e-5)


@pytest.mark.filterwarnings("error:This loss leaves out")
def test_a_loss_function_that_adds_the_cost_makes_the_models_update(tmp_path):
    def own_loss(outputs, labels, num_items_in_batch):
        return summed_loss(outputs, labels, num_items_in_batch) + 0.1 * outputs.ponder_loss

    close(updated(head_trainer("tokens", tmp_path, None, own_loss)), updated(head_trainer("tokens", tmp_path)), 1e-5)


def classes_loss(model, ids, cost):
    output = model(ids)
    return F.cross_entropy(output.logits, ids[:, 0] % 2) + (cost and cost * output.ponder_loss)


LOSSES = {
    "plain": lambda model, ids, cost: classes_loss(model, ids, cost),
    "scaled": lambda model, ids, cost: 1024 * classes_loss(model, ids, cost) / 4096,
    "accumulated": lambda model, ids, cost: sum(classes_loss(model, row[None], cost) / len(ids) for row in ids),
    "two passes": lambda model, ids, cost: classes_loss(model, ids, cost) - classes_loss(model, ids.flip(1), cost) / 2,
    "zero advantage": lambda model, ids, cost: 0 * classes_loss(model, ids, 0) + classes_loss(model, ids[:1], cost),
    "compiled": lambda model, ids, cost: classes_loss(torch.compile(model, backend="aot_eager"), ids, cost),
    "the model's": lambda model, ids, cost: model(ids, labels=ids[:, 0] % 2).loss * 3,
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("cost", [0, 0.1])
@pytest.mark.filterwarnings("ignore:This loss leaves out")
def test_the_gradient_is_the_derivative_of_the_users_loss(name, cost):
    torch.compiler.reset()
    shallow = {"num_encoder_steps": 2, "halting_threshold": 0.4, "hidden_act": "gelu"}
    model = tiny.model(ut.UniversalTransformerForSequenceClassification, **shallow).double().train()
    ids, parameters = torch.stack(tiny.rows(*[4] * 8)), list(model.parameters())
    gradients = torch.autograd.grad(LOSSES[name](model, ids, cost), parameters)
    direction = [torch.randn_like(parameter) for parameter in parameters]

    @torch.no_grad()
    def moved(distance):
        other = copy.deepcopy(model)
        for parameter, change in zip(other.parameters(), direction, strict=True):
            parameter += distance * change
        return LOSSES["plain" if name == "compiled" else name](other, ids, cost).item()

    slope = sum((gradient * change).sum() for gradient, change in zip(gradients, direction, strict=True))
    assert slope.item() == pytest.approx((moved(1e-6) - moved(-1e-6)) / 2e-6, abs=1e-6)


@pytest.mark.parametrize("passes_labels", [False, True])
def test_a_backward_pass_without_the_cost_says_so_once(passes_labels):
    model, labels = tiny.model(ut.UniversalTransformerForSequenceClassification).train(), torch.tensor([0, 1, 1])

    def backward(model, share=None):
        output = model(**tiny.inputs(), labels=labels if passes_labels else None)
        (F.cross_entropy(output.logits, labels) + (0 if share is None else share * output.ponder_loss)).backward()

    with warnings.catch_warnings(action="error"):
        backward(model, 0.1)
        backward(tiny.model(type(model), ponder_weight=0).train())
        backward(tiny.model(type(model), halting="none").train())
    with pytest.warns(UserWarning, match=r"leaves out the ponder cost.*outputs\.ponder_loss"):
        backward(model)
    with warnings.catch_warnings(action="error"):
        backward(model)


@pytest.mark.parametrize("config", [{"loss_at_every_step": True}, {"halting": "confidence"}])
def test_a_loss_at_every_step_is_not_dropped(config, tmp_path):
    smoothed = updated(head_trainer("tokens", tmp_path, config, label_smoothing_factor=0.1))
    close(smoothed, updated(head_trainer("tokens", tmp_path, config | {"label_smoothing": 0.1})), 1e-5)
    with pytest.raises(ValueError, match="trains on every step's logits, but the model got no `labels`"):
        head_trainer("tokens", tmp_path, config, summed_loss).train()


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize(
    "config", [{}, {"transition": "sepconv", "position_embedding": "relative", "layers_per_step": 2}]
)
def test_activation_checkpointing_changes_no_update(reentrant, config, tmp_path):
    config, calls = {**config, "dropout": 0.2, "attention_dropout": 0.1}, {True: 0, False: 0}
    results = []
    for on in (True, False):
        trainer = head_trainer("seq2seq", tmp_path, config, **trainers.checkpointing(on, use_reentrant=reentrant))
        attention = trainer.model.model.decoder.recurrence.layers[0].self_attn
        attention.register_forward_hook(lambda *_, on=on: calls.update({on: calls[on] + 1}))
        results.append(updated(trainer))
    close(*results, 1e-5)
    assert calls[True] == 2 * calls[False]


@pytest.mark.parametrize("field", ["dropout", "attention_dropout"])
def test_fsdps_own_checkpointing_is_exact_without_dropout_and_refused_with_it(field):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2, auto_wrap_policy="transformer_based_wrap")
    plain, model = tiny.model().train(), tiny.model().train()
    plugin.set_auto_wrap_policy(model)
    fsdp2_apply_ac(SimpleNamespace(state=SimpleNamespace(fsdp_plugin=plugin)), model)
    close(*(list(tiny.gradients(each, each(**tiny.batch()).loss).values()) for each in (model, plain)), 1e-5)
    setattr(model.config, field, 0.1)
    with pytest.raises(ValueError, match="draws dropout anew"):
        model(**tiny.batch())


@pytest.mark.slow
@pytest.mark.parametrize(
    "config", [{}, {"transition": "sepconv", "position_embedding": "rotary", "norm_position": "post"}]
)
def test_bf16_training_learns(config, tmp_path):
    settings = {"bf16": True, "optim": "adamw_torch", "learning_rate": 0.02, "max_steps": 25}
    trainer, dtypes = head_trainer("seq2seq", tmp_path, config, **settings), set()
    trainer.model.lm_head.register_forward_hook(lambda module, args, output: dtypes.add(output.dtype))
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before / 2
    assert dtypes == {torch.bfloat16}


@pytest.mark.parametrize("kind", ["causal", "tokens", "class"])
def test_metrics_get_the_logits_alone(kind, tmp_path):
    trainer = head_trainer(kind, tmp_path)
    close(
        torch.from_numpy(trainer.predict(trainers.pairs()).predictions),
        trainer.model(**trainer.data_collator(trainers.pairs())).logits,
    )


def test_generation_metrics_choose_the_best_model(tmp_path):
    scores, seen = iter([0.1, 0.9, 0.5]), []

    def metrics(prediction):
        seen.append(prediction.predictions)
        return {"score": next(scores)}

    every_step = {"max_steps": 3, "eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score"}
    generation = {"predict_with_generate": True, "generation_num_beams": 2, "generation_max_length": 7}
    trainer = trainers.trainer(tiny.model(), tmp_path, compute_metrics=metrics, **every_step, **best, **generation)
    trainer.train()

    saved = AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "checkpoint-2")
    close(trainer.model.state_dict(), saved.state_dict(), 0)
    batch = trainer.data_collator(trainers.pairs())
    output = saved.generate(
        batch["input_ids"],
        attention_mask=batch["attention_mask"],
        num_beams=2,
        max_length=7,
        return_dict_in_generate=True,
    )
    assert output.sequences.tolist() == seen[1][:, : output.sequences.shape[1]].tolist()
    # Trainer saves `use_cache=False` into the config, which must not slow generation down.
    assert not saved.config.use_cache
    assert output[CACHE] is not None


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    python("-m", "tests.trainers", "killed", tmp_path / "broken", status=-signal.SIGKILL)
    assert [path.name for path in (tmp_path / "broken").glob("checkpoint-*")] == ["checkpoint-3"]
    resumed = trainers.long_run(tmp_path / "broken")
    resumed.train(resume_from_checkpoint=True)
    close(resumed.model.state_dict(), updated(trainers.long_run(tmp_path / "whole")), 0)


def test_a_module_around_the_model_is_trained_on_its_own_logits(tmp_path):
    class Scaled(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner, self.config, self.scale = inner, inner.config, torch.nn.Parameter(torch.ones(()))

        def forward(self, input_ids, attention_mask, labels=None, **kwargs):
            output = self.inner(input_ids, attention_mask, labels=labels, **kwargs)
            output.logits = output.logits * self.scale
            return output

    plain = head_trainer("tokens", tmp_path, {"ponder_weight": 0}, label_smoothing_factor=0.1)
    assert (
        abs(updated(Trainer(Scaled(plain.model), plain.args, plain.data_collator, trainers.pairs()))["scale"] - 1)
        > 0.01
    )


def test_a_loop_logs_the_arithmetic_of_its_untied_twin(tmp_path):
    def flops(**config):
        trainer = head_trainer("tokens", tmp_path, config)
        trainer.train()
        return trainer.state.total_flos

    untied = flops(halting="none", num_encoder_steps=1, layers_per_step=4)
    assert flops(halting="none", num_encoder_steps=4) == untied
    assert untied / 4 < flops(num_encoder_steps=4, halting_threshold=0.5) < untied


def test_a_gate_that_the_loss_cannot_train_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"`halting='gate'` trains on every step's logits.*freeze"):
        head_trainer("tokens", tmp_path, {"halting": "gate"}, summed_loss).train()
