"""The `text2text-generation` pipeline, which Transformers 5 no longer has."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSeq2SeqLM, GenerationConfig, Pipeline, pipelines
from transformers.tokenization_utils_base import LARGE_INTEGER

from ..errors import UsageError
from .compat import REMOVED_TASKS, generation_arguments

_STOCK_NAME = "text2text-generation"
_OWN_NAME = "universal-transformer"


class UniversalTransformerPipeline(Pipeline):
    """Text in, `{"generated_text": ...}` out. Further keywords go to `generate`.

    With `return_ponder_steps=True`, a result also has the tokens of both sides and the steps that each took.
    """

    _load_tokenizer = True
    _load_processor = _load_image_processor = _load_video_processor = _load_feature_extractor = False
    _pipeline_calls_generate = True
    _default_generation_config = GenerationConfig(max_new_tokens=256)

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """A text gives a list of results. A list of texts gives a result each, or a list each if there are several."""
        if isinstance(inputs, str):
            return super().__call__(inputs, *args, **kwargs)
        if hasattr(inputs, "column_names"):
            raise TypeError("Pass one column of the data set, such as `dataset['source']`.")
        if isinstance(inputs, list | tuple):
            results = super().__call__(list(inputs), *args, **kwargs) if inputs else []
            return [result[0] for result in results] if all(len(result) == 1 for result in results) else results
        if not isinstance(inputs, torch.utils.data.Dataset | dict | bytes) and hasattr(inputs, "__iter__"):
            inputs = (text for text in inputs)  # The base class streams only generators and torch's data sets.
        return super().__call__(inputs, *args, **kwargs)

    def save_pretrained(self, save_directory: Any, **kwargs: Any) -> None:
        # The base class would write `custom_pipelines`, which demands `trust_remote_code` even from our own users.
        self.model.save_pretrained(save_directory, **kwargs)
        self.tokenizer.save_pretrained(save_directory, **kwargs)

    def _sanitize_parameters(self, **kwargs: Any) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
        def pop(*names: str) -> dict[str, Any]:
            return {name: kwargs.pop(name) for name in names if name in kwargs}

        pop("return_text")  # Text is what comes out anyway, unless `return_tensors` is set.
        reading, writing = pop("truncation"), pop("return_tensors", "clean_up_tokenization_spaces")
        return reading, {**kwargs.pop("generate_kwargs", {}), **kwargs}, writing

    def preprocess(self, text: Any, truncation: bool | None = None) -> dict[str, Tensor]:
        if not isinstance(text, str):
            raise TypeError(f"The pipeline takes strings, got {type(text).__name__}.")
        if truncation is None:  # Cut where training did, if the tokenizer has a limit.
            truncation = self.tokenizer.model_max_length < LARGE_INTEGER
        encoded = self.tokenizer(
            (self.prefix or "") + text, truncation=truncation, return_attention_mask=True, return_tensors="pt"
        )
        return {name: encoded[name] for name in ("input_ids", "attention_mask")}

    def _forward(
        self, inputs: dict[str, Tensor], return_ponder_steps: bool = False, **kwargs: Any
    ) -> dict[str, Tensor]:
        kwargs, settings = generation_arguments(self, kwargs)
        if settings.get("stop_strings"):
            kwargs.setdefault("tokenizer", self.tokenizer)
        if return_ponder_steps:
            if not hasattr(self.model.config, "halting"):
                raise UsageError("`return_ponder_steps` needs a Universal Transformer.")
            kwargs.update(return_ponder_steps=True, return_dict_in_generate=True)
        generated: Any = self.model.generate(**inputs, **kwargs)
        sequences = generated if isinstance(generated, Tensor) else generated.sequences
        # A row ends with its first end token. What follows is filler, whose length depends on the batch.
        ends = torch.tensor(settings.get("eos_token_id") if settings.get("eos_token_id") is not None else [-1])
        is_end = torch.isin(sequences[:, 1:], ends.to(sequences.device))
        outputs = {"output_ids": sequences[:, 1:], "output_mask": is_end.cumsum(1) - is_end.long() == 0}

        batch = len(inputs["input_ids"])
        if return_ponder_steps:
            outputs.update({name: rows.repeat_interleave(len(sequences) // batch, 0) for name, rows in inputs.items()})
            outputs.update(input_steps=generated.encoder_ponder_steps, output_steps=generated.decoder_ponder_steps)
            outputs["output_mask"] &= generated.decoder_ponder_steps > 0  # A stop string ends a row too.
        return {name: value.unflatten(0, (batch, -1)) for name, value in outputs.items()}

    def postprocess(
        self, outputs: dict[str, Tensor], return_tensors: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> list[dict[str, Any]]:
        results = []
        for number in range(outputs["output_ids"].shape[1]):
            row = {name: value[0, number] for name, value in outputs.items()}
            ids = row["output_ids"][row["output_mask"]]
            if return_tensors:
                result: dict[str, Any] = {"generated_token_ids": ids}
            else:
                cleaning = {"clean_up_tokenization_spaces": clean_up_tokenization_spaces}
                result = {"generated_text": self.tokenizer.decode(ids, skip_special_tokens=True, **cleaning)}
            if "input_steps" in row:
                real = row["attention_mask"].bool()
                result["input_tokens"] = self.tokenizer.convert_ids_to_tokens(row["input_ids"][real].tolist())
                result["encoder_ponder_steps"] = row["input_steps"][real].tolist()
                result["generated_tokens"] = self.tokenizer.convert_ids_to_tokens(ids.tolist())
                result["decoder_ponder_steps"] = row["output_steps"][row["output_mask"]].tolist()
            results.append(result)
        return results


def register_pipeline() -> None:
    """Registers both task names, except one that is taken already."""
    registry = pipelines.PIPELINE_REGISTRY
    for task in (_OWN_NAME, _STOCK_NAME):
        if task not in registry.get_supported_tasks():
            registry.register_pipeline(task, UniversalTransformerPipeline, pt_model=AutoModelForSeq2SeqLM, type="text")
    # `pipeline()` refuses a name on this list before it looks in the registry.
    REMOVED_TASKS.pop(_STOCK_NAME, None)
