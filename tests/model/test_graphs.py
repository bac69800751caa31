"""Static caches, whole graphs, export, and how often the host waits for the device."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BartConfig, BartForConditionalGeneration, StaticCache

import transformers_ut as ut
from tests import tiny
from tests.model.invariants import dense_layout
from tests.model.test_cache import HEADS, VARIED, prompts
from tests.tiny import close
from transformers_ut.integrations.attention import _one_query_attention
from transformers_ut.model.outputs import CACHE

SHALLOW = {"num_encoder_steps": 3, "num_decoder_steps": 3, "halting_threshold": 0.6}
TRACED_WHOLE = pytest.mark.skipif(torch.__version__ < "2.7", reason="torch 2.6 cannot trace this")


@pytest.mark.slow
@HEADS
@pytest.mark.parametrize("settings", [{"halting": "none"}, {}, {"transition": "sepconv", "num_prelude_layers": 1}])
@pytest.mark.parametrize("beams", [1, 3])
def test_a_static_cache_changes_no_token(head, settings, beams):
    model = tiny.model(head, seed=3, **settings)
    for inputs in (prompts(), tiny.inputs([4, 4])):
        options = {**inputs, **VARIED, "num_beams": beams}
        assert torch.equal(model.generate(**options, cache_implementation="static"), model.generate(**options))


@torch.no_grad()
def test_a_static_cache_names_its_limit_and_can_be_reset():
    model, ids = tiny.model(ut.UniversalTransformerForCausalLM), tiny.rows(4)[0][None]
    cache = StaticCache(model.config, max_cache_len=6)
    logits = model(ids, cache=cache).logits
    with pytest.raises(ValueError, match="`max_cache_len` is 6, but the call needs 8"):
        model(ids, cache=cache)
    with pytest.raises(ValueError, match="`attention_mask` has 1 entries for 5 tokens"):
        model(ids[:, :1], torch.ones(1, 1), cache=cache)
    cache.reset()
    with pytest.raises(ValueError, match="made for 1 rows, but the call has 2"):
        model(ids.expand(2, -1), cache=cache)
    close(model(ids, cache=cache).logits, logits)


def test_a_static_cache_is_allocated_before_a_prompts_first_chunk():
    model, buffers = tiny.model(ut.UniversalTransformerForCausalLM, seed=3, transition="sepconv"), []
    expected = model.generate(**prompts(), **VARIED, num_beams=2)

    def note(module, args, kwargs):
        buffers.append([buffer.data_ptr() for buffer in kwargs[CACHE].layers[0].channels.values()])

    model.register_forward_pre_hook(note, with_kwargs=True)
    options = {"cache_implementation": "static", "prefill_chunk_size": 2, "num_beams": 2}
    assert torch.equal(model.generate(**prompts(), **VARIED, **options), expected)
    assert len(buffers[0]) == 3 and all(each == buffers[0] for each in buffers)


def test_on_an_accelerator_packed_tokens_give_attention_no_new_shapes(monkeypatch):
    model, inputs, shapes = tiny.model(ut.UniversalTransformerEncoderModel), tiny.inputs((9, 3, 5, 8)), set()
    stock = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(
        "torch.nn.functional.scaled_dot_product_attention", lambda q, *a, **k: shapes.add(q.shape) or stock(q, *a, **k)
    )
    expected = model(**inputs).last_hidden_state
    assert len(shapes) > 1
    shapes.clear()
    monkeypatch.setattr("transformers_ut.model.packing._SHRINKS_ON", ())
    close(model(**inputs).last_hidden_state, expected)
    assert shapes == {(4, 2, 9, 8)}


@pytest.fixture
def graphs():
    """The real front end, without the minutes that generating C++ takes. Lists the graphs that it makes."""
    torch.compiler.reset()
    made = []
    return made, lambda function: torch.compile(function, fullgraph=True, backend=lambda g, _: made.append(g) or g)


@pytest.mark.slow
@TRACED_WHOLE
def test_one_graph_gives_the_same_loss_and_gradients():
    torch.compiler.reset()
    model = tiny.model(num_encoder_steps=1, num_decoder_steps=2, halting_threshold=0.4, transition="sepconv").train()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for batch in (tiny.batch(), tiny.batch((2, 7, 7), (6, 6, 1), seed=5)):
        output, expected = compiled(**batch), model(**batch)
        close(dict(output), dict(expected))
        close(tiny.gradients(model, output.loss), tiny.gradients(model, expected.loss))


@pytest.mark.slow
@TRACED_WHOLE
@HEADS
def test_a_compiled_forward_generates_with_two_graphs(head, graphs):
    model, (made, compiler) = tiny.model(head, num_encoder_steps=1, num_decoder_steps=2, halting_threshold=0.4), graphs
    options = {**VARIED, "return_dict_in_generate": True, "return_ponder_steps": True}
    lengths = [(7,), (7,)] if model.config.is_encoder_decoder else [(7, 3, 5), (2, 7, 4)]
    batches = [tiny.inputs(each, seed, side="left") for seed, each in enumerate(lengths)]
    thresholds = [{}, {"halting_threshold": 0.45}]
    expected = [model.generate(**inputs, **options, **each) for inputs, each in zip(batches, thresholds, strict=True)]
    model.forward = compiler(model.forward)
    for inputs, threshold, wanted in zip(batches, thresholds, expected, strict=True):
        output = model.generate(**inputs, **options, **threshold, cache_implementation="static")
        close(*({name: value for name, value in each.items() if torch.is_tensor(value)} for each in (output, wanted)))
    assert len(wanted.get("ponder_steps", wanted.get("decoder_ponder_steps")).unique()) > 1
    assert len(made) == 2  # the prompt's, and one for all further tokens, at any threshold


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="An older torch unrolls the loop")
@pytest.mark.parametrize(
    "settings",
    [
        {"transition": "sepconv", "step_embedding": "learned", "input_injection": "concat"},
        {"halting": "none"},
        {"halting": "kl", "halting_threshold": 0.9, "num_coda_layers": 1, "halted_keys": "last", "cache_steps": 3},
    ],
)
@torch.no_grad()
def test_a_graph_holds_a_real_loop(settings, graphs):
    model, (made, compiler) = tiny.model(ut.UniversalTransformerForCausalLM, num_decoder_steps=50, **settings), graphs
    ids, results = tiny.pad(tiny.rows(6, 6))[0], []
    for forward in (model.forward, compiler(model.forward)):
        cache = StaticCache(model.config, max_cache_len=6)
        model(ids[:, :3], cache=cache)
        outputs = [forward(ids[:, [at]], cache=cache) for at in range(3, 6)]
        results.append([torch.cat([output[name] for output in outputs]) for name in ("logits", "ponder_steps")])
    close(*results)
    assert (len(results[0][1].unique()) > 1) == model.config.learns_to_halt
    assert [sum("while_loop" in str(node.target) for node in graph.graph.nodes) for graph in made] == [1]


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.13", reason="An older torch unrolls the loop")
@torch.no_grad()
def test_a_graph_has_a_loop_for_each_block(graphs):
    model, (made, compiler) = tiny.model(ut.UniversalTransformerEncoderModel, num_blocks=3, **SHALLOW), graphs
    wanted, found = (forward(**tiny.inputs()) for forward in (model.forward, compiler(model.forward)))
    close((found[0], found.ponder_steps), (wanted[0], wanted.ponder_steps))
    assert len(wanted.ponder_steps.unique()) > 2
    assert [sum("while_loop" in str(node.target) for node in graph.graph.nodes) for graph in made] == [3]


@pytest.mark.slow
@TRACED_WHOLE
def test_the_manuals_recipe_serves_prompts_as_they_come_and_a_second_model(graphs):
    made, compiler = graphs
    for shape, lengths in (({}, (5, 7, 9, 3, 12, 8)), ({"hidden_size": 32, "norm_eps": 1e-6}, (6,))):
        plain, model = (tiny.model(ut.UniversalTransformerForCausalLM, seed=3, **shape) for _ in range(2))
        model.generation_config.update(cache_implementation="static", max_cache_len=64)
        model.forward = compiler(model.forward)
        for length in lengths:
            inputs = tiny.inputs([length]) | {"min_new_tokens": 3, "max_new_tokens": 3 + length % 2}
            assert torch.equal(model.generate(**inputs), plain.generate(**inputs))
    assert len(made) <= 5


@pytest.mark.slow
@TRACED_WHOLE
@pytest.mark.parametrize(
    ("head", "lengths"),
    [
        (ut.UniversalTransformerForCausalLM, (7,)),
        pytest.param(ut.UniversalTransformerForCausalLM, (7, 3, 5), marks=pytest.mark.exhaustive),
        pytest.param(ut.UniversalTransformerForSeq2SeqLM, (7,), marks=pytest.mark.exhaustive),
        pytest.param(ut.UniversalTransformerForSeq2SeqLM, (7, 3, 5), marks=pytest.mark.exhaustive),
    ],
)
def test_the_real_compiler_generates_the_same(head, lengths):
    """It takes a minute, and finds faults that the front end alone does not."""
    torch.compiler.reset()
    model, inputs = tiny.model(head, seed=3), tiny.inputs(lengths, side="left")
    expected = model.generate(**inputs, **VARIED)
    model.forward = torch.compile(model.forward, fullgraph=True)
    assert torch.equal(model.generate(**inputs, **VARIED, cache_implementation="static"), expected)


@pytest.mark.parametrize("bias", [None, torch.linspace(-2, 2, 20).view(1, 4, 1, 5)])
def test_one_querys_attention_written_out_is_the_same(bias):
    query, (keys, values) = torch.randn(1, 4, 1, 8), torch.randn(2, 1, 2, 5, 8)
    expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, bias, scale=1, enable_gqa=True)
    close(_one_query_attention(query, keys, values, bias), expected.transpose(1, 2))


@pytest.mark.slow
def test_a_compiled_forward_generates_with_the_default_cache():
    torch.compiler.reset()
    model = tiny.model(ut.UniversalTransformerForCausalLM, num_decoder_steps=2, halting_threshold=0.4)
    expected = model.generate(**prompts(), max_new_tokens=3)
    model.forward = torch.compile(model.forward, backend="eager")
    assert torch.equal(model.generate(**prompts(), max_new_tokens=3), expected)


def other_inputs(model, lengths, seed):
    inputs = tiny.inputs(lengths, seed)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tiny.inputs(lengths, seed + 1)["input_ids"]
    return inputs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("head", "settings"),
    [
        (ut.UniversalTransformerForSeq2SeqLM, {"position_embedding": "aligned", "position_restart_token_id": 5}),
        (ut.UniversalTransformerForCausalLM, {"position_embedding": "rotary"}),
        (ut.UniversalTransformerForSequenceClassification, {"halting": "none", "transition": "sepconv"}),
    ],
)
def test_an_export_serves_other_inputs_and_shapes(head, settings):
    model = tiny.model(head, **SHALLOW, **settings)
    inputs, free = other_inputs(model, (7, 3, 5), 0), torch.export.Dim.AUTO
    exported = torch.export.export(model, (), inputs, dynamic_shapes=dict.fromkeys(inputs, (free, free)), strict=False)
    other = other_inputs(model, (2, 9, 9, 4), 3)
    close(
        dict(exported.module()(**other)), dict(model(**other, **({"use_cache": False} if model.can_generate() else {})))
    )


@pytest.mark.slow
@TRACED_WHOLE
def test_onnx_runtime_matches(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    model = tiny.model(num_encoder_steps=1, num_decoder_steps=2, halting_threshold=0.4)
    inputs, free = other_inputs(model, (7, 3, 5), 0), torch.export.Dim.AUTO
    shapes = dict.fromkeys(inputs, (free, free))
    torch.onnx.export(model, (), tmp_path / "model.onnx", kwargs=inputs, dynamic_shapes=shapes, dynamo=True)
    other = other_inputs(model, (2, 9, 9, 4), 3)
    found = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {name: x.numpy() for name, x in other.items()})
    expected = model(**other, use_cache=False)
    close(tuple(map(torch.from_numpy, found)), expected.to_tuple())
    assert len(expected.decoder_ponder_steps.unique()) > 1


def waits(run):
    """Counts what reads a tensor's values on the host, or lets them decide a shape."""
    found = []

    class Operators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            shaping = torch.Tag.dynamic_output_shape in operator.tags
            if operator is torch.ops.aten.index.Tensor:
                shaping = any(index is not None and index.dtype == torch.bool for index in args[1])
            if shaping or torch.Tag.data_dependent_output in operator.tags:
                found.append(operator)
            return operator(*args, **kwargs or {})

    class Lists(TorchFunctionMode):  # On a CPU, `tolist` reaches no operator.
        def __torch_function__(self, function, types, args=(), kwargs=None):
            found.extend([function] if function is torch.Tensor.tolist else [])
            return function(*args, **kwargs or {})

    with Operators(), Lists():
        run()
    return len(found)


def waits_for_a_token(model, inputs, **options):
    def generate(count):
        return waits(lambda: model.generate(**inputs, min_new_tokens=count, max_new_tokens=count, **options))

    return (generate(9) - generate(3)) / 6


@pytest.mark.slow
@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
@pytest.mark.parametrize("lengths", [(6,), (7, 3, 5)])
@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}])
def test_a_token_waits_no_more_than_barts_and_once_for_each_step(layout, lengths, options):
    sizes = {
        f"{stack}_{name}": 2 for stack in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")
    }
    bart, inputs = (
        BartForConditionalGeneration(BartConfig(vocab_size=24, d_model=8, **sizes)).eval(),
        tiny.inputs(lengths),
    )
    allowed = waits_for_a_token(bart, inputs, **options)
    with layout():
        assert 0 < waits_for_a_token(tiny.model(halting="none"), inputs, **options) <= allowed
        assert waits_for_a_token(tiny.model(), inputs, **options) <= allowed + 5


@pytest.mark.parametrize("layout", [torch.enable_grad, dense_layout])
@pytest.mark.parametrize("settings", [{}, {"position_embedding": "relative", "transition": "sepconv"}])
def test_an_update_waits_five_times_at_most_and_once_for_each_step(layout, settings):
    fixed, halting, batch = tiny.model(halting="none", **settings), tiny.model(**settings), tiny.batch()
    with layout():
        assert 0 < waits(lambda: fixed.train()(**batch).loss.backward()) <= 5
        assert waits(lambda: halting.train()(**batch).loss.backward()) <= 5 + 10
