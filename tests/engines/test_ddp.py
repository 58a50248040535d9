"""ddpfix beside what DDP users already use."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from ..cases.case import WIDTH
from ..cases.reduction import WithSpare
from ..grad_sync.programs import FailsInBackward, Failure
from ..oracle import assert_same_weights, differing_weights, weights_of
from ..ranks import launch, run_ranks, succeeded
from ..training import TINY_BUCKETS, assert_trains_right, batch, names, one_device, seeded, stack, train

WRAPPINGS = {
    "prepare": lambda model: ddpfix.prepare(model, **TINY_BUCKETS),
    "prepare(DDP)": lambda model: ddpfix.prepare(DistributedDataParallel(model, **TINY_BUCKETS)),
}
each_wrapping = pytest.mark.parametrize("wrap", WRAPPINGS.values(), ids=WRAPPINGS.keys())


class Branching(WithSpare):
    def forward(self, x, takes_spare=False):
        return super().forward(self.spare(x) if takes_spare else x)


def counting_hook(sent, bucket):
    sent.append(bucket.buffer().numel())
    return default_hooks.allreduce_hook(None, bucket)


@each_wrapping
def test_no_sync_sends_each_gradient_once_to_a_step(wrap):
    def run(rank):
        model, sent = wrap(stack()), []
        model.register_comm_hook(sent, counting_hook)
        for index in range(6):
            with model.no_sync() if index % 3 < 2 else contextlib.nullcontext():
                model(batch(index, rank)).sum().backward()
        return sum(sent) / sum(parameter.numel() for parameter in model.parameters())

    assert run_ranks(run, group=True) == [2, 2]


def test_the_same_script_runs_on_one_device():
    model = ddpfix.prepare(seeded(stack))
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    with model.join(), model.no_sync():
        assert not model.require_backward_grad_sync
        weights = train(model, 0)
    assert_same_weights(weights, one_device(seeded(stack), [0]))
    assert not hasattr(model, "process_group")
    assert "require_backward_grad_sync" not in vars(model)


@each_wrapping
def test_fp16_compression_gives_what_stock_ddp_gives(wrap):
    def run(rank):
        results = []
        for model in (
            wrap(seeded(WithSpare)),
            DistributedDataParallel(seeded(WithSpare), find_unused_parameters=True),
        ):
            model.register_comm_hook(None, default_hooks.fp16_compress_hook)
            model(batch(0, rank)).sum().backward()
            results.append([parameter.grad for parameter in model.parameters()])
        return results

    for ours, stock in run_ranks(run, group=True):
        torch.testing.assert_close(ours, stock, rtol=0, atol=0)
        assert torch.equal(ours[0], ours[0].half().float())


def test_powersgd_gives_what_stock_ddp_gives_and_survives_an_unfreezing():
    def compressed(model):
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=1, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        return model

    def run(rank):
        ours = train(compressed(ddpfix.prepare(seeded(stack))), rank)
        stock = train(compressed(DistributedDataParallel(seeded(stack))), rank)
        model = compressed(ddpfix.prepare(seeded(stack)))
        model[0].requires_grad_(False)
        train(model, rank)
        return ours, stock, train(model.requires_grad_(), rank)

    (ours, stock, unfrozen), (_, _, unfrozen_elsewhere) = run_ranks(run, group=True)
    assert_same_weights(ours, stock)
    assert differing_weights(ours, one_device(seeded(stack), range(2)))
    assert_same_weights(unfrozen, unfrozen_elsewhere)
    assert differing_weights(unfrozen, weights_of(seeded(stack))) == list(unfrozen)


def uneven_reference(counts, counts_joined_ranks, momentum=0.0):
    model = seeded(Branching)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)
    for index in range(max(counts)):
        active = [rank for rank, count in enumerate(counts) if index < count]
        optimizer.zero_grad()
        loss = sum(model(batch(index, rank), index == rank).square().mean() for rank in active)
        (loss / len(counts if counts_joined_ranks else active)).backward()
        optimizer.step()
    return weights_of(model)


def train_unevenly(model, optimizer, rank, counts):
    for index in range(counts[rank]):
        optimizer.zero_grad()
        with model.no_sync():
            (model(batch(index, rank), index == rank).square().mean() / 2).backward()
        (model(batch(index, rank), index == rank).square().mean() / 2).backward()
        optimizer.step()


@each_wrapping
@pytest.mark.parametrize(("counts", "counts_joined_ranks"), [((0, 5, 3), True), ((4, 2, 4), False)])
def test_join_with_uneven_inputs(wrap, counts, counts_joined_ranks):
    def run(rank):
        model = wrap(seeded(Branching, rank))
        with model.join(divide_by_initial_world_size=counts_joined_ranks):
            train_unevenly(model, torch.optim.SGD(model.parameters(), lr=0.1), rank, counts)
        return weights_of(model)

    for weights in run_ranks(run, ranks=3, group=wrap is not WRAPPINGS["prepare"]):
        assert_same_weights(weights, uneven_reference(counts, counts_joined_ranks))


def test_join_can_throw_on_every_rank():
    def run(rank):
        model = ddpfix.prepare(stack())
        with model.join(throw_on_early_termination=True):
            train(model, rank, steps=2 + rank)

    assert all("exhausted" in outcome.error for outcome in launch(run))


def test_zero_redundancy_optimizer_with_join():
    def run(rank):
        from torch.distributed.optim import ZeroRedundancyOptimizer

        model = ddpfix.prepare(seeded(Branching, rank), **TINY_BUCKETS)
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9)
        with Join([model, optimizer]):
            train_unevenly(model, optimizer, rank, (3, 5))
        return weights_of(model)

    for weights in run_ranks(run, group=True):
        assert_same_weights(weights, uneven_reference((3, 5), True, momentum=0.9))


def test_grad_scaler_autocast_and_clipping():
    def run(ranks, wrap):
        model = wrap(seeded(Branching))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler, norms = torch.amp.GradScaler("cpu", init_scale=64.0), []
        for index in range(5):
            optimizer.zero_grad()
            for rank in ranks:
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(batch(index, rank), rank == 0).float().square().mean()
                overflow = float("inf") if (index, rank) == (2, 1) else 1
                scaler.scale(loss * overflow / len(ranks)).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05))
            scaler.step(optimizer)
            scaler.update()
        return weights_of(model), norms[:2] + norms[3:], scaler.get_scale()

    reference, expected_norms, _ = run([0, 1], lambda model: model)
    for weights, norms, scale in run_ranks(lambda rank: run([rank], ddpfix.prepare)):
        assert_same_weights(weights, reference)
        torch.testing.assert_close(norms, expected_norms)
        assert scale == 32


def test_a_process_group_of_the_users():
    def run(rank):
        pair = dist.new_group([1, 2])
        weights = train(ddpfix.prepare(seeded(stack, rank), process_group=pair), rank)
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())  # hangs if ddpfix made a group on two ranks only
        return weights

    alone, *paired = run_ranks(run, ranks=3, group=True)
    assert_same_weights(alone, one_device(seeded(stack, 0), [0]))
    for weights in paired:
        assert_same_weights(weights, one_device(seeded(stack, 1), [1, 2]))


@pytest.mark.parametrize(
    "wrap",
    [
        lambda model: torch.compile(ddpfix.prepare(model), backend="aot_eager"),
        lambda model: ddpfix.prepare(torch.compile(model, backend="eager")),
        pytest.param(
            lambda model: torch.compile(DistributedDataParallel(ddpfix.prepare(model)), backend="aot_eager"),
            marks=pytest.mark.long,
        ),
    ],
    ids=["after", "before", "around a wrapper"],
)
def test_torch_compile(wrap):
    def run(ranks, wrap):
        plain = seeded(Branching)
        model, optimizer = wrap(plain), torch.optim.SGD(plain.parameters(), lr=0.1, weight_decay=0.1)
        for index in range(4):
            optimizer.zero_grad()
            for rank in ranks:
                (model(batch(index, rank), index == rank).square().mean() / len(ranks)).backward()
            optimizer.step()
        return weights_of(plain), torch._dynamo.utils.counters["stats"]["calls_captured"]

    for weights, compiled_calls in run_ranks(lambda rank: run([rank], wrap), group=True):
        assert_same_weights(weights, run([0, 1], lambda model: model)[0])
        assert compiled_calls


def test_an_average_of_the_weights_kept_on_one_rank():
    def run(rank):
        model = ddpfix.prepare(seeded(stack, rank))
        average = copy.deepcopy(model).eval() if rank == 0 else None
        for _ in range(2):
            weights = train(model, rank, steps=3)
            if average is not None:
                for kept, current in zip(average.parameters(), model.parameters(), strict=True):
                    kept.data.lerp_(current.data, 0.5)
                average(batch(0, 9))
            dist.barrier()
        return weights

    reference = seeded(stack)
    one_device(reference, range(2), steps=3)
    expected = one_device(reference, range(2), steps=3)
    for weights in run_ranks(run, group=True):
        assert_same_weights(weights, expected)


def test_a_deep_copy_trains_in_sync():
    def run(rank):
        return train(copy.deepcopy(ddpfix.prepare(seeded(stack, rank))), rank)

    for weights in run_ranks(run):
        assert_same_weights(weights, one_device(seeded(stack), range(2)))


def test_a_gan():
    def run(ranks, wrap):
        models = generator, critic = [wrap(model) for model in seeded(lambda: (stack(), stack()))]
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5) for model in models]
        for index in range(6):
            critic.zero_grad()
            for rank in ranks:
                (critic(batch(index, rank)).square().mean() / len(ranks)).backward()
                (-critic(generator(batch(index, rank + 5)).detach()).mean() / len(ranks)).backward()
            optimizers[1].step()
            generator.zero_grad()
            critic.requires_grad_(index % 2 == 0)
            for rank in ranks:
                (critic(generator(batch(index, rank + 7))).mean() / len(ranks)).backward()
            critic.requires_grad_(True)
            optimizers[0].step()
        return weights_of(nn.Sequential(*models))

    for outcome in succeeded(launch(lambda rank: run([rank], WRAPPINGS["prepare"]))):
        assert_same_weights(outcome.value, run([0, 1], lambda model: model))
        assert not [warning for warning in outcome.warnings if "ddpfix" in warning]


@pytest.mark.parametrize("groups", [1, 2])
def test_two_models_of_several_buckets_with_a_branch_on_one_rank(groups):
    def build():
        def step(models, index, rank):
            first, second = models if (index + rank) % 4 else models[::-1]
            second(first(batch(index, rank), rank == 0), index == 3 + rank).square().mean().backward()

        return nn.ModuleList([Branching(), Branching()]), step

    def wrap(models):
        ddpfix.prepare(models[0], **TINY_BUCKETS)
        ddpfix.prepare(models[1], process_group=dist.new_group() if groups == 2 else None, **TINY_BUCKETS)
        return models

    assert_trains_right(build, wrap, group=True, report_on=lambda models: models[0])


def test_a_whole_model_skipped_on_one_rank():
    def build():
        def step(models, index, rank):
            x = models[0](batch(index, rank))
            (models[1](x) if index % 3 == rank else x).square().mean().backward()

        return nn.ModuleList([stack(), stack()]), step

    def wrap(models):
        return nn.ModuleList(ddpfix.prepare(model, **TINY_BUCKETS) for model in models)

    assert assert_trains_right(build, wrap, report_on=lambda models: models[1])[0].ddp_kwargs is None


@each_wrapping
@pytest.mark.parametrize("through", ["forward", "children"])
def test_a_backward_that_raises_on_every_rank_leaves_the_next_step_right(wrap, through):
    def build():
        def step(model, index, rank):
            layers = getattr(model, "module", model)
            if index in (0, 3) and dist.is_initialized():
                with pytest.raises(Failure):
                    layers[2 * rank :](
                        FailsInBackward.apply(layers[: 2 * rank](batch(9, 9).requires_grad_()))
                    ).sum().backward()
                model.zero_grad()
            (model if through == "forward" else layers[:])(batch(index, rank)).square().mean().backward()

        return stack(), step

    assert_trains_right(build, wrap, group=True)


def test_collectives_inside_backward_with_a_branch_on_one_rank():
    class Summed(torch.autograd.Function):
        """As SyncBatchNorm does, with no effect on the numbers."""

        @staticmethod
        def forward(context, x):
            return x.clone()

        @staticmethod
        def backward(context, gradient):
            total = torch.ones(WIDTH)
            if dist.is_initialized():
                dist.all_reduce(total)
                total /= dist.get_world_size()
            return gradient * total

    class Net(WithSpare):
        def forward(self, x, takes_spare):
            x = Summed.apply(self.first(x))
            return self.second(self.spare(x) if takes_spare else x)

    def build():
        return (
            Net(),
            lambda model, index, rank: model(batch(index, rank), (index, rank) != (3, 1)).sum().backward(),
        )

    assert_trains_right(build, WRAPPINGS["prepare"], group=10)


def test_a_wrapper_around_a_parent_is_adopted_and_exchanges_once():
    def run(rank):
        parent = seeded(lambda: nn.Sequential(WithSpare(), stack(), WithSpare()), rank)
        ddpfix.prepare(parent[0])
        ddpfix.prepare(parent[2])
        wrapper, sent = DistributedDataParallel(parent, find_unused_parameters=True), []
        wrapper.register_comm_hook(sent, counting_hook)
        weights = train(wrapper, rank)
        return (
            weights,
            sum(sent) / sum(each.numel() for each in parent.parameters()),
            ddpfix.report(parent[0]),
        )

    reference = one_device(seeded(lambda: nn.Sequential(WithSpare(), stack(), WithSpare())), range(2))
    for weights, exchanges, report in run_ranks(run, group=True):
        assert_same_weights(weights, reference)
        assert exchanges == 6
        assert any("find_unused_parameters=True was replaced" in note for note in report.notes)


def test_restore_gives_a_wrapper_its_reducer_back():
    def run(rank):
        wrapper = ddpfix.prepare(DistributedDataParallel(seeded(stack)))
        train(wrapper, rank, steps=2)
        ddpfix.restore(wrapper)
        return train(wrapper, rank, steps=2), type(wrapper) is DistributedDataParallel

    reference = seeded(stack)
    one_device(reference, range(2), steps=2)
    expected = one_device(reference, range(2), steps=2)
    for weights, is_plain in run_ranks(run, group=True):
        assert_same_weights(weights, expected)
        assert is_plain


def test_the_users_keywords_win():
    def run(rank):
        model = seeded(stack, rank)
        model.register_buffer("own", torch.tensor(rank))
        model._ddp_params_and_buffers_to_ignore = ["4.bias"]
        model = ddpfix.prepare(model, broadcast_buffers=False, gradient_as_bucket_view=True)
        weights = train(model, rank)
        storages = {parameter.grad.untyped_storage().data_ptr() for parameter in model.parameters()}
        return weights, model.own.item(), len(storages), names(ddpfix.report(model))

    (first, *rest_of_first), (second, *rest_of_second) = run_ranks(run, group=True)
    assert differing_weights(first, second) == ["4.bias"]
    assert (rest_of_first, rest_of_second) == ([0, 2, set()], [1, 2, set()])


def test_gradients_kept_by_the_script_are_not_overwritten():
    def run(rank):
        model, kept = ddpfix.prepare(stack()), []
        for index in range(3):
            model.zero_grad()
            model(batch(index, rank)).sum().backward()
            kept.append((model[0].weight.grad, model[0].weight.grad.clone()))
        return all(torch.equal(*pair) for pair in kept)

    assert all(run_ranks(run))
