"""A loss from `gather` or `mean` trains to the one-device weights, uneven and short last batches included."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel

import ddpfix

from .training import assert_same_training, quietly, train


def classes(model, inputs, labels):
    scores, labels = ddpfix.gather((model(inputs), labels))
    return F.cross_entropy(scores.transpose(1, 2), labels)


def in_batch_negatives(model, inputs, labels):
    first, second = (ddpfix.gather(model(view).mean(1)) for view in (inputs, inputs.flip(2)))
    return F.cross_entropy(first @ second.T, torch.arange(len(first), device=first.device))


def dice_and_weight_decay(model, inputs, labels):
    whole = ddpfix.gather({"masks": model(inputs)[..., 0].sigmoid(), "truth": labels > 1})
    dice = 2 * (whole["masks"] * whole["truth"]).sum() / (whole["masks"].sum() + whole["truth"].sum())
    return 1 - dice + 0.1 * next(model.parameters()).square().sum()


def tokens_picked_by_a_mask(model, inputs, labels):
    scores, labels = ddpfix.gather((model(inputs)[labels > 0], labels[labels > 0]))
    return F.cross_entropy(scores, labels)


def changed_in_place(model, inputs, labels):
    return ddpfix.gather(model(inputs)).div_(2).square().mean()


def gradient_penalty(model, inputs, labels):
    scores = ddpfix.gather(model(inputs.requires_grad_()))
    (slopes,) = torch.autograd.grad(scores.sum(), inputs, create_graph=True)
    return scores.mean() + ddpfix.gather(slopes).square().mean()


def own_rows_against_all(model, inputs, labels):
    """Each rank has a loss of its own, so their gradients differ."""
    own = model(inputs).mean(1)
    return ddpfix.mean((own @ ddpfix.gather(own).T).logsumexp(1).mean(), weight=len(own))


def mean_of_a_gathered_loss(model, inputs, labels):
    return ddpfix.mean(ddpfix.gather(model(inputs)).square().mean(), weight=len(labels))


def centred_by_the_mean(model, inputs, labels):
    scores = model(inputs)
    return ddpfix.gather(scores * ddpfix.mean(scores.mean(0), weight=len(scores)).exp()).square().mean()


def mean_of_samples(model, inputs, labels):
    return ddpfix.mean(F.cross_entropy(model(inputs).transpose(1, 2), labels), weight=len(labels))


def mean_of_rare_tokens(model, inputs, labels):
    """Some ranks have none, and their loss is 0 / 0."""
    mask = inputs[..., 0] > 1.2
    losses = F.cross_entropy(model(inputs).transpose(1, 2), labels, reduction="none")
    has_any = ddpfix.gather(mask).any()
    mask = mask if has_any else ~mask
    return ddpfix.mean((losses * mask).sum() / mask.sum(), weight=mask.sum())


def children_called_directly(model, inputs, labels):
    scores = model[2](model[0](inputs).tanh())
    return ddpfix.mean(F.cross_entropy(scores.transpose(1, 2), labels), weight=len(labels))


LOSSES = [
    classes,
    in_batch_negatives,
    dice_and_weight_decay,
    tokens_picked_by_a_mask,
    changed_in_place,
    gradient_penalty,
    own_rows_against_all,
    mean_of_a_gathered_loss,
    centred_by_the_mean,
    mean_of_samples,
    mean_of_rare_tokens,
]


def compare(losses, on_ranks, **settings):
    by_rank = quietly(lambda rank: [train(each, **on_ranks) for each in losses], **settings)
    for loss_of, results in zip(losses, zip(*by_rank, strict=True), strict=True):
        print(loss_of.__name__)
        assert_same_training(results, train(loss_of))


def test_on_three_ranks():
    compare([*LOSSES, children_called_directly], {}, ranks=3, group=30)


@pytest.mark.parametrize("group", [None, True], ids=["no group", "nccl"])
def test_on_gpus(group):
    losses = LOSSES if group else LOSSES[:1]
    compare(losses, {"device": "cuda"}, on_gpus=True, group=group)


def test_beside_stock_ddp():
    compare(LOSSES, {"wrap": DistributedDataParallel}, ranks=3, group=30)


def one_ahead(loader):
    batches = iter(loader)
    current = next(batches)
    for following in batches:
        yield current
        current = following
    yield current


def test_under_a_prefetcher():
    losses = [classes, tokens_picked_by_a_mask, mean_of_samples, mean_of_rare_tokens]
    compare(losses, {"batches": one_ahead}, ranks=3)


def test_accumulation_under_autocast():
    def run(rank=0):
        steps = iter(range(100))

        def loss_of(model, inputs, labels):
            no_sync = model.no_sync if next(steps) % 2 else contextlib.nullcontext
            with no_sync():
                mean_of_samples(model, inputs.flip(1), labels).backward()
            with torch.autocast("cpu", torch.bfloat16):
                scores, halves = ddpfix.gather((model(inputs).detach(), inputs.half()))
                assert (scores.dtype, halves.dtype) == (torch.bfloat16, torch.float16)
                assert ddpfix.mean(halves.mean()).dtype == torch.float16
            return classes(model, inputs, labels)

        return train(loss_of)

    assert_same_training(quietly(run, ranks=3), run())
