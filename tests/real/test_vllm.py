"""vLLM gives what `generate` gives. It finds the plugin by its entry point: nothing here registers it."""

import json
import re
from contextlib import contextmanager
from urllib.request import urlopen

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests import tiny
from tests.real.conftest import SMOL
from tests.real.engines import (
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
from tests.real.servers import (
    LOOP,
    assert_loop_is_as_started,
    assert_streams_eight_chats,
    running,
    save_halting_model,
)
from transformers_ut import UniversalTransformerForSequenceClassification

vllm = pytest.importorskip("vllm", reason="vLLM needs an environment of its own: run scripts/test-vllm")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

CACHE = 2**27
SERVE = ("-m", "vllm.entrypoints.cli.main", "serve")
FLAGS = ("--host", "127.0.0.1", "--dtype", "float32", "--gpu-memory-utilization", 0.1)


@pytest.fixture(autouse=True)
def on_loopback(monkeypatch):
    variables = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "VLLM_NO_USAGE_STATS": "1"}
    for name, value in (variables | {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def engine(monkeypatch):
    """Starts one in this process, which takes two requests at a time, in chunks of 16 tokens."""
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")

    @contextmanager
    def start(folder, **options):
        small = {"max_model_len": 56, "max_num_seqs": 2, "max_num_batched_tokens": 16, "block_size": 32}
        small |= {"kv_cache_memory_bytes": CACHE, "gpu_memory_utilization": 0.1}
        llm = vllm.LLM(str(folder), dtype="float32", skip_tokenizer_init=True, **small | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()

    return start


def served(llm, requests):
    settings = [vllm.SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, logprobs=0) for _, n in requests]
    results = llm.generate([{"prompt_token_ids": prompt} for prompt, _ in requests], settings, use_tqdm=False)
    assert results[-1].num_cached_tokens == 32, "A prefix must be shared."
    answers = [(list(result.outputs[0].token_ids), result.outputs[0].logprobs) for result in results]
    return [(ids, [each[token].logprob for token, each in zip(ids, scores, strict=True)]) for ids, scores in answers]


@pytest.mark.parametrize("name", [*RULES, *FAMILIES])
def test_every_rule_and_family(name, engine, tmp_path):
    model = checkpoint(name, tmp_path)
    with engine(tmp_path / name) as llm:
        assert_same(served(llm, REQUESTS), generated(model, REQUESTS))


@pytest.mark.parametrize("flags", [(), FOLDED], ids=["plain", "folded"])
def test_smollm2(converted, engine, flags):
    folder = converted(SMOL, *flags)
    requests = chats(folder)
    requests.append((requests[0][0] + requests[1][0][-5:], 4))  # It shares a whole block with the first.
    with engine(folder) as llm:
        answers = served(llm, requests)
    assert_same(answers, generated(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), requests))


def test_a_backend_that_stores_only_as_it_attends(engine, tmp_path):
    model = checkpoint("act-deep", tmp_path)
    with engine(tmp_path / "act-deep") as llm:
        llm.apply_model(lambda served: setattr(served.slots, "stores_alone", False))
        assert_same(served(llm, REQUESTS), generated(model, REQUESTS))


def test_overrides_come_before_the_generation_config_and_that_before_the_config(engine, tmp_path):
    model = random_model(**RULES["act-deep"])
    vars(model.generation_config).update(num_decoder_steps=4, halting_threshold=0.6)
    model.save_pretrained(tmp_path)
    with engine(tmp_path, hf_overrides={"num_decoder_steps": 2}) as llm:
        assert_same(served(llm, REQUESTS), generated(model, REQUESTS, num_decoder_steps=2))


def test_another_rule_takes_the_saved_ones_place(engine, tmp_path):
    checkpoint("act", tmp_path)
    rule = {"halting": "converged", "halting_threshold": 0.55}
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "act", **rule)
    with engine(tmp_path / "act", hf_overrides=rule) as llm:
        assert_same(served(llm, REQUESTS), generated(model, REQUESTS))


@pytest.mark.parametrize(
    ("settings", "options", "named"),
    [
        ({"transition": "sepconv"}, {}, "sepconv"),
        ({"cache_steps": 2}, {}, "cache_steps"),
        ({"position_embedding": "relative"}, {}, "position_embedding='relative'"),
        ({"head_size": 8}, {}, "`head_size` of 8"),
        ({"halting": "none"}, {"hf_overrides": {"halting_threshold": 0.5}}, "`halting_threshold` has no effect"),
        ({"step_embedding": "learned"}, {"hf_overrides": {"num_decoder_steps": 9}}, "the learned step table has 5"),
        ({"num_key_value_heads": 1}, {"tensor_parallel_size": 2}, "must divide the 1 key heads"),
        ({"qk_norm": "full"}, {"tensor_parallel_size": 2}, "qk_norm"),
        ({}, {"pipeline_parallel_size": 2}, "Pipeline parallelism is not supported"),
        ({}, {"enable_lora": True}, "does not support LoRA"),
    ],
)
def test_what_vllm_cannot_serve_is_refused_by_name(settings, options, named, engine, tmp_path):
    random_model(**settings).save_pretrained(tmp_path)
    with pytest.raises((ValueError, NotImplementedError), match=named), engine(tmp_path, **options):
        pass


@pytest.mark.parametrize(
    ("head", "named"), [((), "a seq2seq model"), ((UniversalTransformerForSequenceClassification,), "an encoder")]
)
def test_other_heads_are_refused(head, named, engine, tmp_path):
    tiny.model(*head).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"this is {named}"), engine(tmp_path):
        pass


def test_eight_chats_stream_at_once(converted, tmp_path):
    folder = converted(SMOL)
    with running(tmp_path, *SERVE, folder, *FLAGS, "--kv-cache-memory-bytes", 4 * CACHE) as client:
        assert_streams_eight_chats(client, folder)


@pytest.mark.parametrize(
    "flags",
    [("--data-parallel-size", 2, "--api-server-count", 1), ("--tensor-parallel-size", 2)],
    ids=["data", "tensor"],
)
def test_two_processes_serve_a_users_part_at_the_depth_and_threshold_of_the_start(flags, tmp_path):
    model = save_halting_model(folder := tmp_path / "model")
    own = ("--trust-remote-code", "--hf-overrides", json.dumps(LOOP), "--kv-cache-memory-bytes", CACHE)
    with running(tmp_path, *SERVE, folder, *FLAGS, *own, *flags) as client:
        assert_loop_is_as_started(client, folder, model)
        with urlopen(str(client.base_url.join("/metrics"))) as page:
            tokens = re.findall(r"^vllm:generation_tokens_total\S+ (.+)", page.read().decode(), re.M)
    if "--data-parallel-size" in flags:
        assert len(tokens) == 2 and all(map(float, tokens)), "Both engines must answer."
    else:
        assert "Worker_TP1" in (tmp_path / "server.log").read_text()
