"""Entering and leaving a simulation."""

import copy
import sys
import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import ddpfix
from ddpfix import simulate
from ddpfix.simulator import OLDEST_TORCH, count_work, why_unavailable


def snapshot():
    """Every attribute of torch's modules and of their classes, and the state that C++ holds."""
    owners = {"threading.Thread": threading.Thread}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "torch" and not name.startswith(("torch.ops", "torch._ops")):
            owners[name] = module
            owners.update(
                {f"{name}.{key}": v for key, v in vars(module).items() if issubclass(type(v), type)}
            )
    attributes = {
        f"{name}.{key}": value
        for name, owner in owners.items()
        for key, value in vars(owner).items()
        if key not in ("__warningregistry__", "__slotnames__", "next_id", "count")  # torch's own counters
    }
    native = (torch.overrides._get_current_function_mode_stack(), torch.get_device_module().__name__)
    return attributes, native


def changes(before, after):
    assert after[1] == before[1]
    absent = object()
    names = before[0].keys() | after[0].keys()
    return sorted(name for name in names if before[0].get(name, absent) is not after[0].get(name, absent))


def train_a_little():
    model = nn.DataParallel(nn.Sequential(nn.Linear(2, 2), nn.Dropout()).cuda())
    optimizer = torch.optim.Adam(model.parameters())
    checkpoint(model.module, torch.ones(4, 2).cuda(), use_reentrant=False).sum().backward()
    checkpoint(torch.exp, torch.ones(1, requires_grad=True), use_reentrant=False).backward()
    model(torch.ones(4, 2)).sum().backward()
    optimizer.step()
    assert torch.get_device_module() is torch.cuda
    return copy.deepcopy(model)


@pytest.mark.parametrize("raises", [False, True])
def test_torch_is_as_it_was_afterwards(raises):
    with simulate(3):  # torch imports some of its modules at first use
        train_a_little()
    before = snapshot()
    try:
        with simulate():
            train_a_little()
            assert "torch._C._scatter" in changes((before[0], snapshot()[1]), snapshot())
            if raises:
                torch.ones(2).cuda() + torch.ones(2)
    except RuntimeError:
        assert raises
    assert changes(before, snapshot()) == []
    assert not torch.cuda.is_available()


def test_the_default_device_does_not_outlive_the_block():
    with simulate():
        torch.set_default_device("cuda:1")
        assert torch.ones(1).device == torch.get_default_device() == torch.device("cuda:1")
    assert torch.ones(1).device.type == "cpu"
    assert torch.overrides._get_current_function_mode_stack() == []


def test_a_default_device_from_before_the_block_stays():
    with torch.device("meta"), simulate():
        assert torch.ones(1).is_meta
        assert torch.ones(1, device="cuda").is_cuda
    assert torch.overrides._get_current_function_mode_stack() == []


def test_what_outlives_the_block_is_on_the_cpu_for_good():
    with simulate(3):
        weight = torch.ones(2, device="cuda:2", requires_grad=True)
        loss = weight.to("cuda:1").sum()
        stand_in = torch.Generator
    loss.backward()
    assert weight.grad.numpy().tolist() == [1, 1]
    assert type(stand_in()) is torch.Generator
    with simulate(2):
        assert weight.device.type == "cpu"


def test_a_thread_that_outlives_the_block_sees_no_gpu():
    block_ended, seen = threading.Event(), []

    def wait_and_look(tensor):
        block_ended.wait()
        seen.append((tensor + torch.ones(2)).device.type)

    with simulate():
        thread = threading.Thread(target=wait_and_look, args=(torch.ones(2).cuda(),))
        thread.start()
    block_ended.set()
    thread.join()
    assert seen == ["cpu"]


def test_each_block_starts_afresh():
    torch.manual_seed(7)
    drawn = []
    for gpus in (4, 2):
        with simulate(gpus):
            assert not torch.cuda.is_initialized()
            assert torch.cuda.device_count() == torch.accelerator.device_count() == gpus
            assert torch.cuda.current_device() == 0
            assert torch.cuda.is_initialized()
            torch.cuda.set_device(gpus - 1)
            drawn.append(torch.rand(3, device="cuda").tolist())
    assert drawn[0] == drawn[1]


def test_a_simulated_gpu_says_what_it_is():
    with simulate():
        assert torch.cuda.get_device_name(1) == "Simulated GPU"
        assert torch.cuda.is_bf16_supported()
        assert torch.cuda.mem_get_info()[0] == torch.cuda.get_device_properties(0).total_memory
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        assert torch.cuda.max_memory_allocated() == 0
        assert "Allocated memory" in torch.cuda.memory_summary()


@pytest.mark.parametrize(
    "gpus, error", [(0, ValueError), (-1, ValueError), (200, ValueError), ("2", TypeError), (True, TypeError)]
)
def test_a_bad_count_is_refused(gpus, error):
    with pytest.raises(error, match=r"as in simulate\(gpus=2\)"), simulate(gpus):
        pass
    assert not torch.cuda.is_available()


def test_nesting_is_refused_and_the_outer_block_goes_on():
    with simulate(2):
        with pytest.raises(RuntimeError, match=r"already active.*gpus=2"), simulate(4):
            pass
        assert torch.ones(1, device=1).is_cuda


def test_an_old_torch_is_told_what_it_needs(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.4.1+cu121")
    oldest = ".".join(map(str, OLDEST_TORCH))
    with pytest.raises(RuntimeError, match=f"needs torch {oldest} or newer.*2.4.1"), simulate():
        pass


def test_visible_gpus_get_the_way_to_hide_them(monkeypatch):
    assert why_unavailable() is None
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(RuntimeError, match='CUDA_VISIBLE_DEVICES=""'), simulate():
        pass


def test_work_is_counted_by_device_in_every_thread():
    with simulate(3):
        model = nn.DataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).cuda())
        with count_work() as work:
            model(torch.ones(2, 2))
            torch.ones(2, 2) @ torch.ones(2, 2)
        model(torch.ones(3, 2))
    assert work == {"cuda:0": 2, "cuda:1": 2, "cpu": 1}


class MixesSamples(nn.Linear):
    def forward(self, x):
        return super().forward(x.cumsum(0))


@pytest.mark.filterwarnings("ignore:ddpfix")
@pytest.mark.parametrize(
    "layer, expected", [(nn.Linear, {"cuda:0": 1, "cuda:1": 1}), (MixesSamples, {"cuda:0": 1})]
)
def test_the_work_of_a_trial_is_not_counted(layer, expected):
    with simulate(2):
        model = ddpfix.prepare(layer(3, 3).cuda())
        with count_work() as work:
            model(torch.randn(4, 3).cuda())
    assert work == expected
