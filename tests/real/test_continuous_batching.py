"""Transformers' continuous batching gives what `generate` gives."""

import pytest
import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

from tests import tiny
from tests.real.conftest import SMOL
from tests.real.engines import (
    BIASED,
    DEEP,
    FAMILIES,
    FOLDED,
    REQUESTS,
    RULES,
    assert_same,
    chats,
    checkpoint,
    generated,
    random_model,
)
from transformers_ut.configuration_universal_transformer import PARTS
from transformers_ut.errors import UsageError
from transformers_ut.integrations import compat
from transformers_ut.model.parts.registry import is_built_in

pytest.importorskip("transformers", minversion="5.19")
SMALL = {"page_size": 8, "num_blocks": 32}
PROMPTS = [prompt for prompt, _ in REQUESTS[:3]]


def served(model, requests):
    """Two requests at a time, in chunks of 16 tokens."""
    batching = ContinuousBatchingConfig(**SMALL, max_batch_tokens=16, max_requests_per_batch=2, return_logprobs=True)
    greedy, passes = GenerationConfig(do_sample=False, eos_token_id=-1), []
    with (
        model.continuous_batching_context_manager(greedy, continuous_batching_config=batching) as manager,
        model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: passes.append(ids[0].numel())),
    ):
        names = [manager.add_request(prompt, max_new_tokens=count) for prompt, count in requests]
        results = {result.request_id: result for result in (manager.get_result(timeout=120) for _ in names)}
    assert max(passes) == 16 < len(requests[0][0])
    assert sum(passes) <= sum(len(prompt) + count - 1 for prompt, count in requests) - 16, "A prefix must be shared."
    return [(results[name].generated_tokens, results[name].logprobs) for name in names]


def batch(model, **options):
    results = model.generate_batch(PROMPTS, continuous_batching_config=ContinuousBatchingConfig(**SMALL), **options)
    return [result.generated_tokens for result in results.values()]


@pytest.mark.parametrize("name", [*RULES, *BIASED, *FAMILIES])
def test_every_rule_and_family(name, tmp_path):
    model = checkpoint(name, tmp_path)
    assert_same(served(model, REQUESTS), generated(model, REQUESTS))


def test_no_rule_is_left_out():
    built_in = {name for name, rule in PARTS["halting"].items() if is_built_in(rule)}
    assert {settings.get("halting", "act") for settings in RULES.values()} == built_in - {"input_length"}
    with pytest.raises(ValueError, match="input_length"):
        random_model(halting="input_length")


@pytest.mark.parametrize("flags", [(), FOLDED], ids=["plain", "folded"])
def test_smollm2(converted, flags):
    folder = converted(SMOL, *flags)
    model, requests = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), chats(folder)
    assert_same(served(model, requests), generated(model, requests))


def test_depth_and_threshold_come_from_the_call_or_the_generation_config():
    model, settings = random_model(**DEEP), {"num_decoder_steps": 7, "halting_threshold": 0.6}
    wanted = [tokens for tokens, _ in generated(model, [(prompt, 6) for prompt in PROMPTS], **settings)]
    assert batch(model, max_new_tokens=6) != wanted
    assert batch(model, max_new_tokens=6, **settings) == wanted
    vars(model.generation_config).update(settings)
    assert batch(model, generation_config=GenerationConfig(max_new_tokens=6)) == wanted


def test_a_persistent_manager_keeps_its_depth():
    model = random_model(**DEEP)
    first = batch(model, max_new_tokens=4, persistent_manager=True)
    assert batch(model, max_new_tokens=4, persistent_manager=True) == first
    with pytest.raises(UsageError, match="persistent manager runs with"):
        batch(model, max_new_tokens=4, num_decoder_steps=2)
    model.destroy_cached_continuous_batching_manager()
    assert batch(model, max_new_tokens=4, num_decoder_steps=1) != first


def test_a_request_that_would_run_out_of_positions_is_refused_alone():
    model = random_model(position_embedding="learned", max_position_embeddings=20)
    with model.continuous_batching_context_manager(continuous_batching_config=ContinuousBatchingConfig(**SMALL)) as it:
        it.add_request([3] * 16, max_new_tokens=5)
        with pytest.raises(UsageError, match="16 tokens and up to 6 new ones are too many"):
            it.add_request([3] * 16, max_new_tokens=6)
        assert len(it.get_result(timeout=60).generated_tokens) == 5


@pytest.mark.parametrize(
    ("settings", "named"),
    [({"transition": "sepconv"}, "sepconv"), ({"cache_steps": 2}, "cache_steps"), ({"self_attention": False}, "self_")],
)
def test_what_the_cache_cannot_hold_is_refused_by_name(settings, named):
    with pytest.raises(UsageError, match=named):
        batch(random_model(**settings))


def test_an_older_transformers_is_named(monkeypatch):
    monkeypatch.setattr(compat.transformers, "__version__", "5.17.0")
    with pytest.raises(UsageError, match=r"needs Transformers 5\.19"):
        batch(random_model())


def test_a_seq2seq_model_and_compilation_are_refused():
    with pytest.raises(UsageError, match="this is a seq2seq model"):
        batch(tiny.model())
    with pytest.raises(UsageError, match="compilation off"):
        random_model().init_continuous_batching(None, ContinuousBatchingConfig(**SMALL, default_compile_level=1))
