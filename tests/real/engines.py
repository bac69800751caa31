"""The checkpoints and requests on which each engine must give what `generate` gives."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples.parcae import Parcae  # noqa: F401
from tests import tiny
from tests.convert.looped import FAMILIES, save_looped
from transformers_ut import UniversalTransformerForCausalLM
from transformers_ut.convert import convert

FOLDED = ("--layers-per-step", "7", "--num-prelude-layers", "1", "--num-coda-layers", "1")
# vLLM's smallest head has 32 channels.
SHAPE = {"hidden_size": 64, "tie_word_embeddings": False, "eos_token_id": None, "position_embedding": "rotary"}
DEEP = {"layers_per_step": 2, "num_prelude_layers": 1, "num_coda_layers": 2, "input_injection": True}
RULES = {
    "none": {**DEEP, "halting": "none", "num_key_value_heads": 1},
    "act": {"position_embedding": "sinusoidal"},
    "act-deep": {**DEEP, "position_embedding": "learned", "step_embedding": "learned"},
    "blocks": {"num_blocks": 3, "num_prelude_layers": 1, "num_coda_layers": 1},
    "basic": {"halting": "basic"},
    "accumulated": {"halting": "accumulated", "norm_position": "post"},
    "confidence": {**DEEP, "halting": "confidence", "halting_threshold": 0.17},
    "stable": {**DEEP, "halting": "stable", "halting_threshold": 0.17},
    "gate": {"halting": "gate", "halting_threshold": 0.7, "norm_between_steps": True, "layers_per_step": 2},
    "converged": {"halting": "converged", "halting_threshold": 0.55},
    "kl": {**DEEP, "halting": "kl", "halting_threshold": 0.97},
    "own-injection": {"input_injection": "parcae", "state_init": "random"},
}
BIASED = {name: {"position_embedding": name} for name in ("relative", "aligned")}
BIASED["grid"] = {"position_embedding": "grid", "grid_shape": [7, 8]}

PREFIX, *_ENDS = (row.tolist() for row in tiny.rows(34, 3, 9, 1, 21, 5))
# Prompts and how many tokens each wants. The last shares a prefix with the first, and joins after that has left.
REQUESTS = [(PREFIX + _ENDS[0], 3), (_ENDS[1], 12), (_ENDS[2], 7), (_ENDS[3], 9), (PREFIX + _ENDS[4], 8)]
QUESTIONS = ("What is the capital of France?", "Name a colour.", "Add 2 and 3, and then say why that is so.")


def random_model(**settings):
    return tiny.model(UniversalTransformerForCausalLM, **SHAPE | settings)


def checkpoint(name, folder):
    """Saves the random model of a rule or a family, and returns it."""
    if name in FAMILIES:
        shape = {"head_dim": 32, "max_position_embeddings": 128, "block_size": 128}
        if "n_embd" in FAMILIES[name]:
            shape |= {"n_embd": 128, "init_values": {"std": 0.2, "embed_scale": 128**0.5 if name == "huginn" else 1}}
        save_looped(folder / "source", name, **shape)
        convert(folder / "source", folder / name)
        return AutoModelForCausalLM.from_pretrained(folder / name)
    model = random_model(**(RULES | BIASED)[name])
    model.save_pretrained(folder / name)
    return model


def chats(folder):
    """Requests that share the chat template's system prompt."""
    template = partial(AutoTokenizer.from_pretrained(folder).apply_chat_template, add_generation_prompt=True)
    prompts = [template([{"role": "user", "content": question}])["input_ids"] for question in QUESTIONS]
    return list(zip(prompts, (3, 7, 5), strict=True))


def generated(model, requests, **settings):
    """For each request alone: `generate`'s greedy tokens, and their log-probabilities."""
    answers, steps = [], set()
    shown = {"return_dict_in_generate": True, "output_logits": True, "return_ponder_steps": True}
    for prompt, count in requests:
        ids = torch.tensor([prompt])
        options = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, **shown, **settings}
        output = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        answers.append((output.sequences[0, len(prompt) :].tolist(), torch.cat(output.logits).log_softmax(-1).amax(-1)))
        steps.update(output.ponder_steps[0].tolist())
    if model.config.learns_to_halt and model.config.halting_threshold < 1 and not settings:
        assert len(steps) > 1, "The tokens must halt at different steps."
    return answers


def assert_same(answers, wanted):
    assert [tokens for tokens, _ in answers] == [tokens for tokens, _ in wanted]
    for (_, ours), (_, theirs) in zip(answers, wanted, strict=True):
        tiny.close(torch.tensor(ours), theirs, 2e-4)
