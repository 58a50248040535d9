"""Code that brings its own torch function modes, subclasses, hooks and compilers."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from ddpfix import simulate


@pytest.fixture(autouse=True)
def _two_simulated_gpus():
    with simulate(2):
        yield


class BringTo(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.mul, F.layer_norm):
            args = [arg.to(self.device) if isinstance(arg, torch.Tensor) else arg for arg in args]
        return func(*args, **(kwargs or {}))


class Strays(nn.Module):
    def __init__(self, use_reentrant):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(2))
        self.use_reentrant = use_reentrant

    def block(self, x):
        with BringTo(x.device):
            return x * torch.arange(2) * torch.full((2,), 3, device="cuda:0")

    def forward(self, x):
        return checkpoint(self.block, x * self.weight, use_reentrant=self.use_reentrant)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_mode_moves_operands_in_replicas_and_in_recomputation(use_reentrant):
    model = Strays(use_reentrant).cuda()
    nn.DataParallel(model)(torch.ones(4, 2)).sum().backward()
    assert model.weight.grad.tolist() == [0, 12]


def test_a_mode_sees_a_python_function_once_and_not_what_it_calls():
    seen = []

    class Record(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, args[0].device.index))
            return func(*args, **(kwargs or {}))

    x = torch.ones(2, device="cuda:1")
    with Record():
        F.layer_norm(x, (2,))
    assert seen == [(F.layer_norm, 1)]


def test_the_engines_final_callbacks_see_devices():
    weight, seen = torch.ones(2, device="cuda:1", requires_grad=True), []
    queue = torch.autograd.Variable._execution_engine.queue_callback
    weight.register_hook(lambda _: queue(lambda: seen.append(weight.grad.device.index)))
    with BringTo("cuda:1"):
        (weight * torch.ones(2)).sum().backward()
    assert seen == [1]


def test_a_subclass_keeps_its_type_and_its_device():
    class Labelled(torch.Tensor):
        pass

    result = F.normalize(torch.ones(2, 2).as_subclass(Labelled).cuda(1))
    assert (type(result), result.device.index) == (Labelled, 1)
    with pytest.raises(RuntimeError, match="same device"):
        F.mse_loss(result, torch.ones(2, 2))


def test_saved_tensors_can_be_kept_on_the_cpu():
    x = torch.ones(2, device="cuda:1", requires_grad=True)
    with torch.autograd.graph.save_on_cpu(pin_memory=True):
        y = x.exp()
    assert y.grad_fn._saved_result.device == x.device
    y.sum().backward()
    torch.testing.assert_close(x.grad, y)


def test_a_modules_backward_hook_sees_devices():
    layer, seen = nn.Linear(2, 2).cuda(1), []
    layer.register_full_backward_hook(lambda _, into, out: seen.extend(g.device.index for g in (*into, *out)))
    layer(torch.ones(2, requires_grad=True).cuda(1)).exp().sum().backward()
    assert seen == [1, 1]


@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
def test_compiled_models_run_and_stay_on_their_gpu():
    layer, x = nn.Linear(2, 2).cuda(1), torch.ones(2, device="cuda:1")
    for compiled in (torch.jit.script(layer), torch.compile(layer)):
        torch.testing.assert_close(compiled(x), layer(x))


class MakesTensors(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.arange(2, device=x.device) + torch.ones(2).to(x.device)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_model_runs_on_its_gpu(strict):
    layer, x = MakesTensors(2, 2).cuda(1), torch.ones(3, 2, device="cuda:1")
    torch.testing.assert_close(torch.export.export(layer, (x,), strict=strict).module()(x), layer(x))


def test_a_custom_operators_backward_gets_gradients_on_its_gpu():
    @torch.library.custom_op("ddpfix_tests::product", mutates_args=())
    def product(x: torch.Tensor, factor: torch.Tensor) -> torch.Tensor:
        return x * factor

    product.register_autograd(
        lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
    )
    x = torch.ones(2, device="cuda:1", requires_grad=True)
    product(x, torch.full((2,), 3.0, device="cuda:1")).square().sum().backward()
    assert x.grad.tolist() == [18, 18]
