"""The fast matrix products give the plain ones' results, and step aside whenever they could not."""

import pytest
import torch
from torch import nn
from torch.profiler import profile

from tests import tiny
from tests.tiny import close
from transformers_ut.integrations import onednn
from transformers_ut.integrations.onednn import cpu_kernels


@pytest.fixture(autouse=True)
def onednn_for_any_size(monkeypatch):
    if not (torch.backends.mkldnn.is_available() and onednn.cpu_capabilities().get("architecture") == "x86_64"):
        pytest.skip("This torch has no oneDNN for x86")
    monkeypatch.setattr(onednn, "_ONEDNN_DTYPES", onednn._ONEDNN_DTYPES or (torch.float32,))
    monkeypatch.setattr(onednn, "_MIN_WORK", 1)
    monkeypatch.setattr(onednn, "_CALLS_TO_REPAY", 8)
    monkeypatch.setattr(onednn, "_MIN_WORK_PREPACKED", 1)


def uses_onednn(call):
    with profile() as trace:
        call()
    return any(event.name == "mkldnn::_linear_pointwise" for event in trace.events())


def project(x, *layers, constant=False):
    with cpu_kernels(nn.ModuleList(layers), constant):
        for _ in range(10 if constant else 1):  # Until the weight is prepacked.
            result = torch.cat([layer(x) for layer in layers], dim=-1)
    assert all(type(layer) is nn.Linear for layer in layers)
    return result


def logits(model, **settings):
    output = model.generate(
        **tiny.inputs(),
        max_new_tokens=3,
        min_new_tokens=3,
        return_dict_in_generate=True,
        output_logits=True,
        **settings,
    )
    return torch.stack(output.logits)


@pytest.mark.parametrize("rows", [0, 1, 7, 50, 300])
@pytest.mark.parametrize("bias", [True, False])
def test_values_and_two_derivatives(rows, bias):
    layers, x = nn.ModuleList([nn.Linear(9, 5, bias), nn.Linear(9, 4, bias)]), torch.randn(rows, 9, requires_grad=True)

    def derivatives(y):
        inputs = [x, *layers.parameters()]
        first = torch.autograd.grad(y.sin().sum(), inputs, retain_graph=True)
        (slope,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        return y, first, torch.autograd.grad(slope.square().mean(1).sum(), inputs)

    expected = torch.cat([layer(x) for layer in layers], dim=1)
    close(derivatives(project(x, *layers)), derivatives(expected), 1e-3)
    with torch.no_grad():
        close(project(x, *layers, constant=True), expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("transition", ["ffn", "sepconv"])
def test_the_model_gives_the_same_with_the_kernel_switched_off(transition, monkeypatch):
    model, batch = tiny.model(transition=transition), tiny.batch()

    def results():
        output = model(**batch)
        return output.logits, tiny.gradients(model, output.loss), logits(model, num_beams=2)

    assert uses_onednn(lambda: model(**batch))
    assert uses_onednn(lambda: logits(model))
    fast = results()
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not uses_onednn(results)
    close(fast, results())


def test_checkpointing_gets_the_same_kernel_twice():
    model = tiny.model().train()
    expected = tiny.gradients(model, model(**tiny.batch()).loss)
    model.gradient_checkpointing_enable()
    close(tiny.gradients(model, model(**tiny.batch()).loss), expected)


def test_a_cpu_without_the_kernel_falls_back(monkeypatch):
    monkeypatch.setattr(onednn, "cpu_capabilities", lambda: {"cpu_name": "Apple M2"})
    monkeypatch.setattr(onednn, "_ONEDNN_DTYPES", onednn._onednn_dtypes())
    assert not uses_onednn(lambda: logits(tiny.model()))


@pytest.mark.parametrize("update", ["fused optimizer", "data"])
def test_prepacked_weights_never_go_stale(update):
    model = tiny.model()
    before = logits(model)
    if update == "data":
        model.model.decoder.recurrence.layers[0].self_attn.v_proj.weight.data.mul_(2)
    else:
        model(**tiny.batch()).loss.backward()
        torch.optim.AdamW(model.parameters(), 0.1, fused=True).step()
    fresh = tiny.model(seed=9)
    fresh.load_state_dict(model.state_dict())
    assert not torch.allclose(logits(model), before)
    close(logits(model), logits(fresh))


def test_hooks_act_in_forward_and_generate():
    hooked, changed = tiny.model(), tiny.model()
    hooked.model.decoder.recurrence.layers[0].self_attn.v_proj.register_forward_hook(lambda _, args, output: 0 * output)
    changed.model.decoder.recurrence.layers[0].self_attn.v_proj.apply(
        lambda layer: [p.data.zero_() for p in layer.parameters()]
    )
    close(hooked(**tiny.batch()).logits, changed(**tiny.batch()).logits)
    close(logits(hooked), logits(changed))


def test_autocast_and_function_transforms():
    layer, x = nn.Linear(9, 5), torch.randn(3, 9)
    with torch.autocast("cpu"):
        assert project(x, layer).dtype == torch.bfloat16
        with torch.no_grad():
            assert project(x, layer, constant=True).dtype == torch.bfloat16
    close(torch.func.jacrev(lambda x: project(x, layer))(x), torch.func.jacrev(layer)(x))
