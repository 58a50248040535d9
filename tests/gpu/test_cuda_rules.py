"""CUDA's rules about devices. They hold on real GPUs, so running this file on those checks the simulator.

A test that does not ask for `two_gpus` also runs on one GPU, where `SECOND` is the same as `FIRST`.
"""

import copy
import io
import pickle
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

from ..conftest import gpus, machines_gpu_count

CPU, FIRST, SECOND = "cpu", "cuda:0", "cuda:1"
SAME_DEVICE = "Expected all tensors to be on the same device"


def pytest_generate_tests(metafunc):
    counts = [] if "two_gpus" in metafunc.fixturenames else [pytest.param(1, marks=pytest.mark.one_gpu)]
    metafunc.parametrize("gpu_count", [*counts, 2], indirect=True)


@pytest.fixture(autouse=True)
def gpu_count(request, monkeypatch):
    monkeypatch.setitem(globals(), "SECOND", f"cuda:{request.param - 1}")
    with gpus(request.param):
        yield request.param


def last():
    return torch.device(SECOND).index


def ones(device, *shape, **kwargs):
    return torch.ones(shape or (2, 2), device=device, **kwargs)


def scalar(device, value=2.0, **kwargs):
    return torch.tensor(value, device=device, **kwargs)


def indices(device):
    return torch.tensor([1, 0], device=device)


def where(tensor):
    return str(tensor.device)


def table(names, rows):
    return pytest.mark.parametrize(names, rows.values(), ids=rows.keys())


def made_under_device_context():
    with torch.device(SECOND):
        return nn.Linear(2, 2).weight


def assigned(tensor, index, values):
    tensor[index] = values
    return tensor


@table(
    "make, device",
    {
        "bare index": (lambda: ones(last()), SECOND),
        "device from index": (lambda: ones(torch.device(last())), SECOND),
        "current device": (lambda: ones("cuda"), FIRST),
        "device context": (made_under_device_context, SECOND),
        "cuda": (lambda: ones(CPU).cuda(last()), SECOND),
        "cpu": (lambda: ones(SECOND).cpu(), CPU),
        "to index": (lambda: ones(FIRST).to(last()), SECOND),
        "to tensor": (lambda: ones(CPU).to(ones(SECOND)), SECOND),
        "to dtype": (lambda: ones(SECOND).to(torch.half), SECOND),
        "to meta": (lambda: ones(SECOND).to("meta"), "meta"),
        "type_as": (lambda: ones(CPU).type_as(ones(SECOND)), SECOND),
        "type dtype": (lambda: ones(SECOND).type(torch.long), SECOND),
        "type cpu class": (lambda: ones(SECOND).type(torch.FloatTensor), CPU),
        "type cuda class": (lambda: ones(CPU).type(torch.cuda.LongTensor), FIRST),
        "type cuda name": (lambda: ones(CPU).type("torch.cuda.FloatTensor"), FIRST),
        "like": (lambda: torch.rand_like(ones(SECOND)), SECOND),
        "like elsewhere": (lambda: torch.zeros_like(ones(SECOND), device=CPU), CPU),
        "new": (lambda: ones(SECOND).new(3, 2), SECOND),
        "new_zeros": (lambda: ones(SECOND).new_zeros(3), SECOND),
        "new_tensor": (lambda: ones(SECOND).new_tensor([1.0]), SECOND),
        "as_tensor keeps": (lambda: torch.as_tensor(ones(SECOND), dtype=torch.half), SECOND),
        "as_tensor moves": (lambda: torch.as_tensor(np.ones(2), device=SECOND), SECOND),
        "list of gpu scalars": (lambda: torch.tensor([scalar(SECOND)]), CPU),
        "gpu scalar as size": (lambda: torch.arange(scalar(SECOND, 3)), CPU),
        "gpu scalar as shape": (lambda: ones(CPU).view(scalar(SECOND, 4)), CPU),
        "view": (lambda: ones(SECOND).T[0].data, SECOND),
        "parameter": (lambda: nn.Parameter(ones(SECOND)), SECOND),
        "several results": (lambda: ones(SECOND).max(0).indices, SECOND),
        "python function": (lambda: F.normalize(ones(SECOND)), SECOND),
        "sparse": (lambda: ones(SECOND).to_sparse().coalesce(), SECOND),
        "vmap": (lambda: torch.vmap(lambda row: row * ones(row.device, 2))(ones(SECOND)), SECOND),
        "func.grad": (lambda: torch.func.grad(lambda x: x.square().sum())(ones(SECOND)), SECOND),
        "cpu scalar operand": (lambda: scalar(CPU) * ones(SECOND), SECOND),
        "cpu scalar in where": (lambda: torch.where(ones(SECOND) > 0, scalar(CPU), ones(SECOND)), SECOND),
        "cpu indices": (lambda: ones(SECOND)[indices(CPU)], SECOND),
        "gpu scalar as index": (lambda: ones(CPU)[scalar(SECOND, 1)], CPU),
        "copy_": (lambda: ones(SECOND).copy_(ones(FIRST)), SECOND),
        "slice assignment": (lambda: assigned(ones(CPU), slice(1), ones(SECOND, 1, 2)), CPU),
        "expand_as": (lambda: ones(CPU, 2).expand_as(ones(SECOND)), CPU),
        "foreach by row": (lambda: torch._foreach_mul([ones(FIRST), ones(SECOND)], 2)[1], SECOND),
        "deepcopy": (lambda: copy.deepcopy(ones(SECOND)), SECOND),
        "deepcopy of module": (lambda: copy.deepcopy(nn.Linear(2, 2).to(SECOND)).bias, SECOND),
        "pickle": (lambda: pickle.loads(pickle.dumps(nn.Parameter(ones(SECOND)))), SECOND),
        "to_empty": (lambda: nn.Linear(2, 2, device="meta").to_empty(device=SECOND).weight, SECOND),
        "lazy module": (lambda: nn.LazyLinear(2).to(SECOND)(ones(SECOND)), SECOND),
    },
)
def test_result_is_on(make, device):
    assert where(make()) == device.replace("cuda:1", SECOND)


@table(
    "operation, message",
    {
        "cpu operand": (lambda: ones(FIRST) + ones(CPU), "at least two devices, cuda:0 and cpu!"),
        "gpu scalar with cpu": (lambda: ones(CPU) * scalar(FIRST), SAME_DEVICE),
        "cpu scalar written": (lambda: scalar(CPU).add_(scalar(FIRST)), SAME_DEVICE),
        "cpu scalar stacked": (lambda: torch.stack([scalar(FIRST), scalar(CPU)]), SAME_DEVICE),
        "out": (lambda: torch.add(ones(FIRST), 1, out=ones(CPU)), SAME_DEVICE),
        "embedding": (lambda: nn.Embedding(2, 2).to(FIRST)(indices(CPU)), f"{SAME_DEVICE}.*index_select"),
        "labels": (lambda: F.cross_entropy(ones(FIRST), indices(CPU)), SAME_DEVICE),
        "convolution": (lambda: nn.Conv1d(2, 2, 1)(ones(FIRST)), r"Input type \(torch.cuda.FloatTensor\)"),
        "hidden state": (lambda: nn.GRU(2, 2).to(FIRST)(ones(FIRST), ones(CPU, 1, 2)), "Input and hidden"),
        "gpu indices": (lambda: ones(CPU)[indices(FIRST)], "indices should be either on cpu or on the same"),
        "indexed assignment": (lambda: assigned(ones(FIRST), indices(FIRST), ones(CPU)), SAME_DEVICE),
        "lengths": (
            lambda: pack_padded_sequence(ones(FIRST), indices(FIRST) + 1),
            "should be a 1D CPU int64",
        ),
        "gradient": (lambda: setattr(ones(FIRST), "grad", ones(CPU)), "assign a gradient"),
        "generator": (lambda: torch.rand(2, device=FIRST, generator=torch.Generator()), "type for generator"),
        "pinning": (lambda: ones(FIRST).pin_memory(), "only dense CPU tensors can be pinned"),
        "absent gpu": (lambda: ones(machines_gpu_count()), "invalid device ordinal"),
    },
)
def test_is_refused(operation, message):
    with pytest.raises(RuntimeError, match=message):
        operation()


@table(
    "operation, message",
    {
        "operand": (lambda: ones(FIRST) + ones(SECOND), "at least two devices, cuda:0 and cuda:1!"),
        "scalar": (lambda: ones(FIRST) * scalar(SECOND), SAME_DEVICE),
        "linear": (lambda: nn.Linear(2, 2).to(FIRST)(ones(SECOND)), f"{SAME_DEVICE}.*wrapper_CUDA_addmm"),
        "foreach": (lambda: torch._foreach_add([ones(FIRST)], [ones(SECOND)]), SAME_DEVICE),
    },
)
def test_another_gpus_tensor_is_refused(operation, message, two_gpus):
    with pytest.raises(RuntimeError, match=message):
        operation()


@pytest.mark.parametrize("convert", [torch.Tensor.numpy, np.asarray])
def test_numpy_cannot_read_a_gpu(convert):
    with pytest.raises(TypeError, match=f"can't convert {SECOND} device type tensor to numpy"):
        convert(ones(SECOND))


def test_a_tensor_describes_its_device():
    tensor = ones(SECOND, 1)
    assert (tensor.is_cuda, tensor.is_cpu, tensor.get_device()) == (True, False, last())
    assert tensor.type() == "torch.cuda.FloatTensor"
    assert isinstance(tensor, torch.cuda.FloatTensor)
    assert not isinstance(tensor.cpu(), torch.cuda.FloatTensor)
    assert repr(tensor) == f"tensor([1.], device='{SECOND}')"


@pytest.mark.filterwarnings("ignore:The torch.cuda.*DtypeTensor constructors")
def test_legacy_constructors_use_the_current_gpu():
    with torch.cuda.device(SECOND):
        from_data, from_sizes = torch.cuda.LongTensor([3, 4]), torch.cuda.FloatTensor(3, 4)
    assert (where(from_data), from_data.dtype, from_data.tolist()) == (SECOND, torch.long, [3, 4])
    assert (where(from_sizes), from_sizes.shape) == (SECOND, (3, 4))


def test_a_move_copies_and_staying_does_not():
    array = np.ones(2, dtype=np.float32)
    source = torch.from_numpy(array)
    for moved in (source.cuda(), torch.as_tensor(source, device=FIRST), torch.as_tensor(array, device=FIRST)):
        assert moved.zero_().to(FIRST) is moved
    assert (where(source), source.tolist()) == (CPU, [1, 1])


def test_moving_a_module_keeps_its_parameters_and_takes_their_gradients():
    layer = nn.Linear(2, 2)
    weight = layer.weight
    layer(ones(CPU)).sum().backward()
    layer.to(SECOND)
    assert layer.weight is weight
    assert where(weight) == where(weight.grad) == SECOND


def test_a_moved_parameter_gets_a_new_accumulator(two_gpus):
    weight = nn.Parameter(ones(FIRST))
    before = torch.autograd.graph.get_gradient_edge(weight).node
    weight.data = weight.data.to(SECOND)
    assert torch.autograd.graph.get_gradient_edge(weight).node is not before


def test_the_current_device_belongs_to_a_thread(two_gpus):
    seen = []
    with torch.cuda.device(1):
        thread = threading.Thread(target=lambda: seen.append(where(ones("cuda"))))
        thread.start()
        thread.join()
        seen.append(where(ones("cuda")))
    assert seen == [FIRST, SECOND]
    assert torch.cuda.current_device() == 0


def test_a_stream_makes_its_device_current():
    stream, event = torch.cuda.Stream(SECOND), torch.cuda.Event()
    with torch.cuda.stream(stream):
        assert torch.cuda.current_stream() == stream
        tensor = ones("cuda")
        event.record()
    event.synchronize()
    tensor.record_stream(torch.cuda.current_stream(SECOND))
    assert (where(tensor), event.query()) == (SECOND, True)
    assert torch.cuda.current_stream() == torch.cuda.default_stream(0)


def test_a_loader_pins_its_batches():
    (batch,) = torch.utils.data.DataLoader(ones(CPU), batch_size=2, pin_memory=True)
    assert batch.is_pinned() and where(batch) == CPU
    assert not ones(CPU).is_pinned()


@pytest.mark.parametrize(
    "map_location, device", [(None, SECOND), (CPU, CPU), ({SECOND: FIRST}, FIRST), (lambda s, _: s, CPU)]
)
@pytest.mark.parametrize("as_zip", [True, False])
def test_a_file_remembers_the_device(map_location, device, as_zip):
    file = io.BytesIO()
    torch.save(indices(SECOND), file, _use_new_zipfile_serialization=as_zip)
    loaded = torch.load(io.BytesIO(file.getvalue()), map_location=map_location)
    assert (where(loaded), loaded.tolist()) == (device.replace("cuda:1", SECOND), [1, 0])


def test_safetensors_loads_onto_a_gpu(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    safetensors.save_file({"x": indices(FIRST)}, tmp_path / "file")
    loaded = safetensors.load_file(tmp_path / "file", device=SECOND)["x"]
    assert (where(loaded), loaded.tolist()) == (SECOND, [1, 0])


def test_packed_sequences_keep_their_lengths_on_the_cpu():
    packed = pack_padded_sequence(ones(SECOND, 3, 2, 2), torch.tensor([2, 3]), enforce_sorted=False)
    output, (hidden, _) = nn.LSTM(2, 2).to(SECOND)(packed)
    padded, lengths = pad_packed_sequence(output)
    assert [where(t) for t in (padded, hidden, packed.batch_sizes, lengths)] == [SECOND, SECOND, CPU, CPU]


def test_each_device_has_its_own_random_state(two_gpus):
    torch.manual_seed(1)
    on_cpu, on_first = torch.get_rng_state(), torch.cuda.get_rng_state(0)
    with torch.random.fork_rng(devices=[1]):
        forked = F.dropout(ones(SECOND, 64))
    assert torch.equal(F.dropout(ones(SECOND, 64)), forked)
    assert not torch.equal(F.dropout(ones(SECOND, 64)), forked)
    assert torch.equal(torch.get_rng_state(), on_cpu)
    assert torch.equal(torch.cuda.get_rng_state(0), on_first)
    assert torch.cuda.initial_seed() == 1


def test_replicas_that_fork_the_cpus_random_state_leave_it_as_it_was(two_gpus):
    class Noisy(nn.Module):
        def forward(self, x):
            for _ in range(20):
                with torch.random.fork_rng(devices=[]):
                    noise = torch.rand(100_000, device=x.device)
            return noise[None]

    torch.manual_seed(0)
    before = torch.get_rng_state()
    assert torch.equal(*nn.DataParallel(Noisy(), [0, 1])(ones(FIRST)))
    assert torch.equal(torch.get_rng_state(), before)


def test_one_seed_gives_a_gpu_other_numbers_than_the_cpu():
    generator = torch.Generator(device=SECOND).manual_seed(3)
    assert isinstance(generator, torch.Generator) and generator.device == torch.device(SECOND)
    torch.manual_seed(3)
    drawn = torch.rand(8, device=SECOND, generator=generator)
    assert torch.equal(drawn, torch.rand(8, device=SECOND))
    assert not torch.equal(drawn.cpu(), torch.rand(8))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast_casts_on_gpus_only(dtype):
    layer = nn.Linear(2, 2).to(SECOND)
    with torch.autocast("cuda", dtype):
        low = layer(ones(SECOND))
        assert low.dtype == dtype
        assert low.softmax(0).dtype == low.sum().dtype == F.layer_norm(low, (2,)).dtype == torch.float32
        assert (ones(CPU) @ ones(CPU)).dtype == torch.float32
    low.sum().backward()
    assert (layer.weight.grad.dtype, where(layer.weight.grad)) == (torch.float32, SECOND)
    with torch.autocast("cpu", dtype):
        assert layer(ones(SECOND)).dtype == torch.float32


@pytest.mark.parametrize("options", [{}, {"foreach": False}, {"fused": True}], ids=str)
def test_a_scaled_optimizer_steps_on_two_gpus_and_skips_an_overflow(options):
    weights = [nn.Parameter(ones(FIRST)), nn.Parameter(ones(SECOND))]
    optimizer, scaler = torch.optim.Adam(weights, lr=0.5, **options), torch.amp.GradScaler(init_scale=8)
    for factor in (1, float("inf")):
        optimizer.zero_grad()
        scaler.scale(weights[0].sum() + factor * weights[1].sum().to(FIRST)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(weights, 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 4
    for weight in weights:
        torch.testing.assert_close(weight.data, ones(weight.device) / 2)
        assert optimizer.state[weight]["exp_avg"].device == weight.device


def test_gradients_go_back_to_where_their_tensors_are():
    leaves = [ones(CPU, requires_grad=True), ones(FIRST, requires_grad=True), scalar(CPU, requires_grad=True)]
    loss = ((leaves[0].to(SECOND) + leaves[1].to(SECOND)).sum() + leaves[2]).square()
    gradients = torch.autograd.grad(loss, leaves, create_graph=True)
    assert [where(gradient) for gradient in gradients] == [CPU, FIRST, CPU]
    gradients[1].sum().backward()
    assert [where(leaf.grad) for leaf in leaves] == [CPU, FIRST, CPU]
    assert leaves[2].grad == 8


def test_a_sparse_gradient_is_on_the_gpu():
    embedding = nn.Embedding(4, 2, sparse=True).to(SECOND)
    embedding(indices(SECOND)).sum().backward()
    torch.optim.SparseAdam(embedding.parameters()).step()
    assert embedding.weight.grad.is_sparse and where(embedding.weight.grad) == SECOND


def test_hooks_get_gradients_on_their_gpu_which_is_current():
    seen = {}

    def record(name, gradient):
        seen[name] = (where(gradient), torch.cuda.current_device())

    weight = nn.Parameter(ones(SECOND))
    hidden = weight.exp().sin()
    accumulator = torch.autograd.graph.get_gradient_edge(weight).node
    hidden.register_hook(lambda gradient: record("tensor", gradient))
    hidden.grad_fn.register_hook(lambda leaving, _: record("node", leaving[0]))
    hidden.grad_fn.next_functions[0][0].register_prehook(lambda arriving: record("inner node", arriving[0]))
    accumulator.register_hook(lambda _, arriving: record("accumulator", arriving[0]))
    weight.register_post_accumulate_grad_hook(lambda leaf: record("accumulated", leaf.grad))
    hidden.to(FIRST).sum().backward()
    assert seen == dict.fromkeys(
        ["tensor", "node", "inner node", "accumulator", "accumulated"], (SECOND, last())
    )


def test_a_custom_backward_must_return_gradients_on_the_inputs_device(two_gpus):
    class OneWayTrip(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return tensor.to(SECOND)

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    with pytest.raises(RuntimeError, match="expected device cuda:0 but got cuda:1"):
        OneWayTrip.apply(ones(FIRST, requires_grad=True)).exp().sum().backward()


def test_a_loss_keeps_its_count_of_targets_on_the_gpu():
    loss = F.cross_entropy(ones(SECOND, requires_grad=True), torch.tensor([1, -100], device=SECOND))
    count = loss.grad_fn._saved_total_weight
    assert (where(count), count.item()) == (SECOND, 1)


@pytest.mark.parametrize("use_reentrant", [True, False])
def test_a_checkpoint_recomputes_on_its_gpu_with_the_same_dropout(use_reentrant):
    def block(x):
        return F.dropout(F.layer_norm(x * torch.arange(32).cuda(), (32,))).tanh() * scalar(CPU)

    gradients = []
    for run in (block, lambda x: checkpoint(block, x, use_reentrant=use_reentrant)):
        torch.manual_seed(0)
        x = ones(SECOND, 32, requires_grad=True)
        with torch.cuda.device(SECOND):
            output = run(x)
        output.sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)


def test_the_first_replica_shares_the_originals_memory_and_the_second_does_not(two_gpus):
    layer = nn.Linear(2, 2).to(FIRST)
    first, second = nn.parallel.replicate(layer, [0, 1])
    assert first.weight.data_ptr() == layer.weight.data_ptr() != second.weight.data_ptr()
    assert (where(second.weight), list(second.parameters())) == (SECOND, [])


@pytest.mark.parametrize("batch_device", [CPU, FIRST, SECOND])
def test_data_parallel_gives_the_gradients_of_one_gpu(batch_device, two_gpus):
    model = nn.Sequential(nn.Linear(2, 8), nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)).to(
        FIRST
    )
    batch = torch.randn(5, 3, 2, device=batch_device, requires_grad=True)
    sources = [batch, *model.parameters()]
    whole = torch.autograd.grad(model(batch.to(FIRST))[..., 0].sum(), sources)
    split = torch.autograd.grad(nn.DataParallel(model, [0, 1])(batch)[..., 0].sum(), sources)
    torch.testing.assert_close(split, whole, atol=1e-4, rtol=1e-4)


def test_histc_takes_integers():
    counts = torch.histc(torch.tensor([0, 1, 1], device=SECOND), bins=2, min=0, max=1)
    assert (counts.tolist(), counts.dtype, counts.device.index) == ([1, 2], torch.int64, last())
