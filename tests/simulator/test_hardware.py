"""Memory, device-side asserts, cuDNN and rounding."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from ddpfix import simulate
from ddpfix.simulator import batch_dependent_rounding


def allocated():
    return [torch.cuda.memory_allocated(gpu) for gpu in range(2)]


def test_each_gpu_counts_its_own_storages_until_they_are_freed():
    with simulate(2, memory="2KiB"):
        first = torch.ones(100, device="cuda:0")
        view, second, on_host = first[:10], first.double().cuda(1), first.cpu() + torch.ones(1000, 1)
        assert (allocated(), on_host.is_cpu) == ([400, 800], True)
        del first
        assert allocated() == [400, 800]
        del view, second
        assert allocated() == [0, 0]


def test_an_allocation_past_the_budget_raises_and_the_gpu_goes_on():
    with simulate(2, memory=1000):
        held = torch.ones(200, device="cuda:1")
        for allocate in (held.clone, lambda: torch.ones(200).cuda(1), lambda: held.new_zeros(51)):
            with pytest.raises(torch.OutOfMemoryError, match="GPU 1 has a total capacity of 1000 bytes"):
                allocate()
        assert held.cuda(0).sum() == 200
        assert torch.cuda.mem_get_info(1) == (200, 1000)
        assert torch.cuda.get_device_properties(1).total_memory == 1000
        assert torch.cuda.max_memory_allocated(0) == torch.accelerator.max_memory_allocated(0) == 804 + 1
        torch.cuda.reset_peak_memory_stats(0)
        assert torch.cuda.max_memory_allocated(0) == 0


def test_what_kernels_save_and_what_backward_computes_is_counted():
    with simulate(2, memory="1MB"):
        scores = torch.zeros(10, 100, device="cuda:0", requires_grad=True)
        loss = functional.cross_entropy(scores.cuda(1), torch.zeros(10, dtype=torch.long, device="cuda:1"))
        assert allocated() == [4000, pytest.approx(4000, abs=100)]  # the log-probabilities
        torch.cuda.reset_peak_memory_stats(1)
        loss.backward()
        assert allocated() == [8000, 4]
        assert torch.cuda.max_memory_allocated(1) == pytest.approx(12000, abs=100)


def test_the_replicas_threads_are_counted():
    with simulate(2, memory="1MB"):
        model = nn.DataParallel(nn.Sequential(nn.Linear(1, 1000), nn.Tanh(), nn.Linear(1000, 1)).cuda())
        with pytest.raises(torch.OutOfMemoryError, match="in replica"):
            model(torch.ones(400, 1))


@pytest.mark.parametrize("memory", [0, -1, "8 bananas", "GB", "0.1", 1.5, True])
def test_a_bad_budget_is_refused(memory):
    with pytest.raises((TypeError, ValueError), match='such as "8GB"'), simulate(memory=memory):
        pass


@pytest.mark.parametrize("memory, total", [("8GB", 8 * 10**9), ("1.5 GiB", 3 << 29), ("2m", 2 * 10**6)])
def test_units(memory, total):
    with simulate(memory=memory):
        assert torch.cuda.mem_get_info() == (total, total)


ASSERTING = [
    lambda x, bad: x[bad],
    lambda x, bad: x[0, bad.cpu()],
    lambda x, bad: x[[0, 7]],
    lambda x, bad: x.index_select(0, bad),
    lambda x, bad: x[0].index_select(0, bad),
    lambda x, bad: x[0].gather(0, bad),
    lambda x, bad: x.index_add(0, bad, x),
    lambda x, bad: x.take(bad),
    lambda x, bad: functional.embedding(bad, x),
    lambda x, bad: functional.embedding_bag(bad[None], x),
    lambda x, bad: functional.cross_entropy(x, bad),
    lambda x, bad: functional.one_hot(bad, 2),
    lambda x, bad: functional.binary_cross_entropy(2 * x, x),
    lambda x, bad: x.masked_scatter(x > 0, x[0]),
    lambda x, bad: torch.multinomial(-x, 1),
    lambda x, bad: torch.bernoulli(2 * x),
]


@pytest.mark.parametrize("use", ASSERTING)
def test_a_device_side_assert_is_fatal_to_the_block_and_names_its_line(use):
    message = rf"device-side assert triggered\n.*test_hardware.py:{use.__code__.co_firstlineno} "
    with simulate(2):
        x, other = torch.ones(2, 2).cuda(), torch.ones(()).cuda(1)
        with pytest.raises(torch.AcceleratorError, match=message):
            use(x, torch.tensor([0, 7]).cuda())
        for later in (other.exp, other.item, other.cpu, torch.ones(1).cuda, torch.cuda.synchronize):
            with pytest.raises(torch.AcceleratorError, match=message):
                later()
        assert torch.ones(2).sum() == 2
    with simulate(2):
        assert torch.ones(2).cuda().sum() == 2


def test_what_cuda_checks_on_the_host_is_not_fatal():
    with simulate(2):
        x, good = torch.ones(2, 2).cuda(), torch.tensor([0, 1]).cuda()
        for use in (lambda: x[7], lambda: x[7, good], lambda: x.sum(7), lambda: x.cpu()[[7]]):
            with pytest.raises(IndexError):
                use()
        assert x.sum() == 4


def test_cudnn_is_present_and_puts_recurrent_weights_in_one_block():
    with simulate(2), torch.backends.cudnn.flags(enabled=True):
        assert torch.backends.cudnn.is_available()
        assert torch.backends.cudnn.version() > 90000
        layer, x = nn.LSTM(2, 3), torch.ones(4, 1, 2)
        expected = layer(x)[0]
        torch.testing.assert_close(layer.cuda(1)(x.cuda(1))[0].cpu(), expected)
        assert len({each.untyped_storage().data_ptr() for each in layer.parameters()}) == 1


@pytest.mark.parametrize(
    "make, dtype, least, most",
    [
        (lambda: nn.Linear(64, 64), torch.float32, 1e-7, 2e-6),
        (lambda: nn.Linear(64, 64), torch.bfloat16, 1e-3, 2e-2),
        (lambda: nn.Conv1d(8, 8, 1), torch.float32, 1e-4, 2e-3),  # cuDNN uses TF32 by default
        (lambda: nn.GRU(64, 64, batch_first=True), torch.float32, 1e-4, 2e-3),
    ],
)
def test_rounding_by_batch_size(make, dtype, least, most):
    with simulate(1), batch_dependent_rounding():
        layer, x = make().to("cuda", dtype), torch.randn(4, 8, 64).to("cuda", dtype)
        whole, again, half = (layer(each)[0].flatten()[:512].float() for each in (x, x, x[:2]))
        assert torch.equal(whole, again)
        assert least < (whole - half).abs().max() / whole.abs().max() < most


def test_a_tensor_that_is_resized_is_counted_at_its_new_size():
    with simulate(memory="1MB"):
        x = torch.empty(0, device="cuda")
        x.resize_(1000)
        assert torch.cuda.memory_allocated(0) == 4000
        torch.ones(3000, out=x.resize_(0))
        assert torch.cuda.memory_allocated(0) == 12000
