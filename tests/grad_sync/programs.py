"""Random training programs. A seed decides everything, so that one process can replay every rank."""

import contextlib
import random
import warnings
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import ddpfix

WIDTH = 6
STEPS = 7
LAYERS = ("a", "b", "c", "d", "e")


class Failure(Exception):
    pass


class FailsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        raise Failure


class Reversible(torch.autograd.Function):
    """y1 = x1 + f(x2), y2 = x2 + f(y1). Backward recovers the inputs and runs two passes of its own."""

    @staticmethod
    def forward(context, x1, x2, layer):
        y1 = x1 + layer(x2).tanh()
        y2 = x2 + layer(y1).tanh()
        context.layer = layer
        context.save_for_backward(y1, y2)
        return y1, y2

    @staticmethod
    def backward(context, g1, g2):
        y1, y2 = (saved.detach().requires_grad_() for saved in context.saved_tensors)
        with torch.enable_grad():
            added = context.layer(y1).tanh()
            added.backward(g2)
            x2 = (y2 - added).detach().requires_grad_()
            g1 = g1 + y1.grad
            context.layer(x2).tanh().backward(g1)
        return g1, g2 + x2.grad, None


class Net(nn.Module):
    def __init__(self, reverse_buffers):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(WIDTH, WIDTH) for name in LAYERS})
        self.layers["e"].weight = self.layers["d"].weight
        self.table = nn.Embedding(9, WIDTH, sparse=True)
        self.head = nn.Linear(WIDTH, WIDTH)
        buffers = {
            "near": torch.full((WIDTH,), 0.1),
            "phase": torch.full((WIDTH,), 0.8 + 0.6j),
            "far": torch.ones(WIDTH),
        }
        for name in sorted(buffers, reverse=reverse_buffers):
            self.register_buffer(name, buffers[name])
        self.register_buffer("ramp", torch.zeros(0, 1), persistent=False)

    def forward(self, x, route):
        return self.follow(x, route)

    def follow(self, x, route):
        if len(x) > len(self.ramp):
            self.ramp = torch.arange(len(x))[:, None].to(x) / 10
        x = x * self.far * self.phase.real.to(x) + self.near + self.ramp[: len(x)]
        return travel(self, x, route), self.layers["c"](x)


def travel(net, x, route):
    for name, how in route:
        layer = net.layers[name if name in net.layers else "a"]
        if how == "reentrant":
            x = checkpoint(layer, x, use_reentrant=True)
        elif how == "recomputed":
            x = checkpoint(layer, x, use_reentrant=False)
        elif how == "reversible":
            x = sum(Reversible.apply(x, x.flip(1), layer)) / 2
        elif how == "sparse":
            x = x + net.table(torch.arange(len(x)) * (1 + LAYERS.index(name[0])) % 9)
        elif how == "tied":
            x = x + net.table.weight[: len(x)]
        elif how == "fails":
            x = FailsInBackward.apply(x)
        else:
            x = layer(x)
        x = x.tanh()
    return x


class Part(NamedTuple):
    """One rank's rows for a loss that all ranks share. A process that replays them has every rank's."""

    rows: torch.Tensor
    has_targets: bool


def gathered_loss(parts):
    rows = torch.cat([part.rows for part in parts])
    rows, _ = ddpfix.gather((rows, rows.detach().repeat(1, 100)))  # which a few rows make too large to inline
    return (rows @ rows.T).tanh().mean() + rows.square().mean()


def mean_loss(parts):
    """A rank without targets has 0 / 0."""
    weight = sum(len(part.rows) * part.has_targets for part in parts)
    return ddpfix.mean(
        sum(part.rows.square().sum() * part.has_targets for part in parts) / weight, weight=weight
    )


def own_rows_against_all(parts):
    rows = torch.cat([part.rows for part in parts])
    return ddpfix.mean((rows @ ddpfix.gather(rows).T).tanh().mean(), weight=len(rows))


@dataclass
class Model:
    net: Net
    outer: nn.Module  # what the script calls


class Program:
    def __init__(self, seed):
        self.seed = seed
        choose = self._random("shape")
        self.model_count = choose.choice((1, 1, 2))
        self.wrapping = choose.choice(("plain", "plain", "prepare(DDP)", "DDP(prepare)"))
        self.keywords = {
            "bucket_cap_mb": choose.choice((1e-6, 3e-4, 25)),
            "gradient_as_bucket_view": choose.random() < 0.25,
        }
        self.has_comm_hook = choose.random() < 0.2
        # A steady program lets buckets leave early, so that a surprise makes gradients late.
        self.surprise = choose.choice((0, 0.15, 0.4, 1))
        self.ways = ["plain"] * 3 + choose.sample(
            ("reentrant", "recomputed", "reversible", "sparse", "tied"), 2
        )
        self.can_fail = not self.keywords["gradient_as_bucket_view"] and choose.random() < 0.3
        self.shared_loss = choose.choice((None, None, None, gathered_loss, mean_loss, own_rows_against_all))
        self.has_mean = self.shared_loss in (mean_loss, own_rows_against_all)

    def build(self, rank):
        torch.manual_seed(self.seed + 1000 * rank)
        return [Net(reverse_buffers=rank == 1) for _ in range(self.model_count)]

    def wrap(self, net):
        if self.wrapping == "plain":
            outer = ddpfix.prepare(net, **self.keywords)
        else:
            inner = ddpfix.prepare(net) if self.wrapping == "DDP(prepare)" else net
            outer = DistributedDataParallel(inner, broadcast_buffers=False, **self.keywords)
            if self.wrapping == "prepare(DDP)":
                ddpfix.prepare(outer)
            else:
                with torch.no_grad():
                    outer(torch.ones(1, WIDTH), ())
        if self.has_comm_hook:
            outer.register_comm_hook(None, allreduce_hook)
        return Model(net, outer)

    def change(self, models, step, rank):
        """What all ranks do to the model between steps."""
        choose, net = self._random("change", step), models[0].net
        name = choose.choice(LAYERS)
        change = choose.choice(("freeze", "unfreeze", "cast", "round trip", "replace", "add", *["none"] * 6))
        # Only a call that goes through the model can make new weights equal before they are used. Under a
        # wrapper, another method that is called before the first exchange may be one rank's evaluation.
        entry, has_started = self._entry(step, 0), step > 0 or self.wrapping == "plain"
        is_broadcast = entry == "forward" or (entry == "method" and has_started)
        torch.manual_seed(step + rank * is_broadcast)
        dtype = net.head.weight.dtype
        if change in ("freeze", "unfreeze"):
            net.layers[name].requires_grad_(change == "unfreeze")
        elif change == "cast":
            for model in models:
                model.net.double() if dtype == torch.float32 else model.net.float()
        elif change == "round trip":
            net.double() if dtype == torch.float32 else net.float()
            net.float() if dtype == torch.float32 else net.double()
        elif change in ("replace", "add"):
            net.layers[name if change == "replace" else f"{name}2"] = nn.Linear(WIDTH, WIDTH).to(dtype)
        return change

    def fail(self, models, step, rank):
        """A backward pass that raises on every rank, each at its own depth."""
        if self.can_fail and self._random("fail", step).random() < 0.4:
            route = self._route(step, "failing", rank)
            route.insert(self._random(step, rank).randrange(len(route) + 1), ("a", "fails"))
            with contextlib.suppress(Failure):
                x = self._batch(models, step, 0, rank)
                for model in models:
                    x = model.outer(x, route)[0]
                x.sum().backward()

    def train(self, models, step, ranks):
        """A rank gives its own number, and the replay gives them all."""
        if 0 in ranks and self._random("step", step).random() < 0.3:
            with torch.no_grad():
                models[0].outer(self._batch(models, step, 9, 0), self._route(step, 9, 0))
        choose = self._random("passes", step)
        passes = choose.choice((1, 1, 1, 2, 3))
        for number, whole in enumerate(self._loader(step, passes, ranks[0])):
            with contextlib.ExitStack() as stack:
                if number < passes - 1 and choose.random() < 0.6:
                    for model in models:
                        stack.enter_context(getattr(model.outer, "no_sync", contextlib.nullcontext)())
                if self.shared_loss is not None:
                    self._shared_pass(models, step, number, ranks, whole)
                    continue
                for rank in ranks:
                    rows = self._forward(models, step, number, rank, self._batch(models, step, number, rank))
                    self._backward(models, step, number, rows.square().mean(), 1)

    def _loader(self, step, passes, rank):
        """Its last batch may have fewer samples than there are ranks, and each rank has another seed."""
        if self.shared_loss is None:
            return range(passes)
        choose = self._random("loader", step)
        size, generator = choose.randint(2, 9), torch.Generator().manual_seed(choose.getrandbits(32))
        samples = torch.randn(size * (passes - 1) + choose.randint(1, size), WIDTH, generator=generator)
        loader = DataLoader(samples, size, shuffle=True, generator=generator.manual_seed(step + rank))
        return ddpfix.shard(loader, split_batches=True)

    def _shared_pass(self, models, step, number, ranks, batch):
        parts = []
        for rank, own in zip(ranks, batch.tensor_split(len(ranks)), strict=True):
            x = (own if len(own) else batch[:1]).to(models[0].net.head.weight.dtype).clone().requires_grad_()
            has_targets = rank == 0 or self._random("targets", step, number, rank).random() < 0.7
            parts.append(Part(self._forward(models, step, number, rank, x)[: len(own)], has_targets))
        self._backward(models, step, number, self.shared_loss(parts), len(ranks))

    def _forward(self, models, step, number, rank, x):
        """One row for each sample of `x`."""
        route = self._route(step, number, rank)
        own = self._random("loss", *self._occasion(step, number, rank))
        has_penalty = self._random("backward", step, number).random() < 0.15
        if has_penalty:
            route = [(name, "plain" if how in ("reentrant", "reversible") else how) for name, how in route]
        out, side = self._run(models[0], x, route, self._entry(step, number))
        if own.random() < 0.3:
            out = models[0].net.head(out)
        if own.random() < 0.3:
            out = out + side
        if own.random() < 0.2:
            out = out * models[0].outer(x.flip(0), route[:1])[0]
        if len(models) > 1 and own.random() < 0.8:
            out = models[1].outer(out, route[::-1])[0]
        if has_penalty:
            out = torch.cat([out, *torch.autograd.grad(out.sum(), x, create_graph=True)], dim=1)
        return out

    def _backward(self, models, step, number, loss, ranks):
        """`ranks`: for how many this loss stands. The replay divides the gradients by them all."""
        if self._entry(step, number) == "children":  # with no call and no gradient, a rank would be missing
            loss = loss + models[0].net.head.bias.mean()
        if 0.15 <= self._random("backward", step, number).random() < 0.3:
            (loss * ranks * 0.5).backward(retain_graph=True)
        (loss * ranks).backward()

    @staticmethod
    def _run(model, x, route, entry):
        if entry == "children":
            return travel(model.net, x, route), x
        return (model.outer if entry == "forward" else model.net.follow)(x, route)

    def _entry(self, step, number):
        return self._random("entry", step, number).choice(
            ("forward", "forward", "forward", "method", "children")
        )

    def _batch(self, models, step, number, rank):
        generator = torch.Generator().manual_seed(self._random("batch", step, number, rank).getrandbits(32))
        x = torch.randn(2 + (step + rank) % 4, WIDTH, generator=generator)
        return x.to(models[0].net.head.weight.dtype).requires_grad_()

    def _route(self, step, number, rank):
        choose = self._random("route", *self._occasion(step, number, rank))
        names = [*LAYERS, "a2", "b2"]
        return [(choose.choice(names), choose.choice(self.ways)) for _ in range(choose.randint(0, 6))]

    def _occasion(self, *key):
        return key if self._random("surprise", *key).random() < self.surprise else ()

    def _random(self, *key):
        return random.Random(f"{self.seed} {key}")


def gradients_on_rank(seed, folder):
    program, rank = Program(seed), ddpfix.rank()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        models = [program.wrap(net) for net in program.build(rank)]
        gradients = [_run_step(program, models, step, [rank]) for step in range(STEPS)]
    if program.shared_loss is not None:
        weights = dict(models[0].net.named_parameters())
        ddpfix.save(weights, folder / "weights.pt")
        torch.testing.assert_close(
            torch.load(folder / "weights.pt", weights_only=True), weights, rtol=0, atol=0
        )
    for model in models:
        ddpfix.restore(model.outer)
        ddpfix.restore(model.net)
    return gradients


def gradients_in_one_process(seed, ranks):
    program = Program(seed)
    models = [Model(net, net) for net in program.build(0)]
    return [_run_step(program, models, step, range(ranks)) for step in range(STEPS)]


def _run_step(program, models, step, ranks):
    """By model and name: None, or the values and whether they are sparse."""
    program.change(models, step, ranks[0])
    if len(ranks) == 1:
        program.fail(models, step, ranks[0])
    keeps_zeros = not program.can_fail and (program.seed + step) % 5 == 0
    for model in models:
        model.net.zero_grad(set_to_none=not keeps_zeros)
    program.train(models, step, ranks)
    gradients = {}
    for number, model in enumerate(models):
        for name, parameter in model.net.named_parameters():
            gradients[number, name] = None
            # A rank that adds nothing to a mean has zeros or None, by the layers on its route.
            if parameter.grad is not None and (not program.has_mean or parameter.grad.to_dense().any()):
                values = parameter.grad.to_dense() / len(ranks)
                parameter.data -= 0.1 * values
                # A table that is also used densely may be in a bucket.
                gradients[number, name] = (
                    values.numpy(),
                    parameter.grad.is_sparse and "tied" not in program.ways,
                )
    return gradients


def first_difference(actual, expected):
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert ours.keys() == theirs.keys()
        for key, gradient in ours.items():
            if not _is_same(gradient, theirs[key]):
                return f"step {step}, model {key[0]}, {key[1]}"
    return None


def _is_same(actual, expected):
    if actual is None or expected is None:
        return actual is expected
    return actual[1] == expected[1] and (abs(actual[0] - expected[0]) <= 2e-5 + 1e-3 * abs(expected[0])).all()
