"""What people run on a checkpoint where the package is not installed. The findings go to report.json.

Transformers distributes no example scripts, so `fine_tune` makes the calls that they make on a model.
"""

import json
import sys
from pathlib import Path

sys.modules["transformers_ut"] = None  # Importing it now fails.

import torch  # noqa: E402
import transformers as hf  # noqa: E402

TRUST = {"trust_remote_code": True}
TEXTS = ["a b c d e f", "g h", "h i j k", "l m n"] * 2


def fine_tune(name, auto, prepare, kind=hf.Trainer, config=None, **settings):
    hub = {"cache_dir": None, "revision": "main", "token": None, **TRUST}
    config = hf.AutoConfig.from_pretrained(name, **config or {}, **hub)
    tokenizer = hf.AutoTokenizer.from_pretrained(name, use_fast=True, **hub)
    model = auto.from_pretrained(name, from_tf=False, config=config, dtype=None, **hub)
    if len(tokenizer) > model.get_input_embeddings().weight.shape[0]:
        model.resize_token_embeddings(len(tokenizer))
    rows, collator = prepare(model, tokenizer)
    output = f"tuned-{auto.__name__}"
    schedule = {"max_steps": 3, "learning_rate": 0.01, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}

    def shapes(prediction):
        return {"axes": prediction.predictions.ndim}

    arguments = hf.Seq2SeqTrainingArguments(output, **schedule, **settings)
    trainer = kind(model, arguments, collator, rows, rows, processing_class=tokenizer, compute_metrics=shapes)
    loss = trainer.train().training_loss
    trainer.save_model()
    trainer.create_model_card(finetuned_from=name)
    saved = auto.from_pretrained(output, **TRUST).state_dict()
    torch.testing.assert_close(saved, model.state_dict())
    return {"loss": loss, **trainer.evaluate()}


def pairs(model, tokenizer):
    rows = [{**tokenizer(text), "labels": tokenizer(text_target=text[::-1]).input_ids} for text in TEXTS]
    return rows, hf.DataCollatorForSeq2Seq(tokenizer, model=model)


def blocks(model, tokenizer):
    encoded = tokenizer(" ".join(TEXTS))
    rows = [{name: values[start : start + 6] for name, values in encoded.items()} for start in range(0, 24, 6)]
    return [{**row, "labels": row["input_ids"]} for row in rows], hf.default_data_collator


def masked(model, tokenizer):
    rows = [tokenizer(text, return_special_tokens_mask=True) for text in TEXTS]
    return rows, hf.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.5)


def classes(model, tokenizer):
    model.config.label2id, model.config.id2label = {"x": 0, "y": 1, "z": 2}, dict(enumerate("xyz"))
    rows = [{**tokenizer(text, padding="max_length", max_length=16), "label": len(text) % 3} for text in TEXTS]
    return rows, hf.default_data_collator


def training():
    from peft import LoraConfig, get_peft_model

    # First, so that only the model's own import can have told PEFT of the targets.
    adapted = get_peft_model(
        hf.AutoModelForCausalLM.from_pretrained("causal", **TRUST), LoraConfig(task_type="CAUSAL_LM")
    )
    generating = {"predict_with_generate": True, "generation_max_length": 5, "label_smoothing_factor": 0.1}
    labels = {"num_labels": 3, "finetuning_task": "text-classification", "problem_type": "single_label_classification"}
    runs = {
        "translation": fine_tune("seq2seq", hf.AutoModelForSeq2SeqLM, pairs, hf.Seq2SeqTrainer, **generating),
        "causal": fine_tune("causal", hf.AutoModelForCausalLM, blocks, label_smoothing_factor=0.1),
        "masked": fine_tune("masked", hf.AutoModelForMaskedLM, masked),
        "classes": fine_tune("masked", hf.AutoModelForSequenceClassification, classes, config=labels),
    }
    filled = hf.pipeline("fill-mask", "tuned-AutoModelForMaskedLM", **TRUST)("a <mask> c")
    return {"runs": runs, "targets": sorted(adapted.peft_config["default"].target_modules), "filled": filled[0]}


def harness():
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    tasks = TaskManager(include_path="tasks", include_defaults=False)

    def evaluate(arguments):
        settings = {"device": "cpu", "batch_size": 2, "bootstrap_iters": 0, "task_manager": tasks}
        samples = simple_evaluate("hf", f"{arguments},trust_remote_code=True", ["choose", "write"], **settings)
        return {task: [row["filtered_resps"] for row in rows] for task, rows in samples["samples"].items()}

    found = {"causal": evaluate("pretrained=causal"), "seq2seq": evaluate("pretrained=seq2seq,backend=seq2seq")}
    try:
        evaluate("pretrained=seq2seq")
    except ValueError as error:
        found["refusal"] = str(error)
    return found


if __name__ == "__main__":
    report = {"training": training(), "harness": harness()}
    Path("report.json").write_text(json.dumps(report))
