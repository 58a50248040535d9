"""How arguments divide into chunks, judged from their shapes alone."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn

from ddpfix.batch.scatter import Arguments, Scatter
from ddpfix.patches.patcher import Patcher
from ddpfix.replicas.building import isolated_copy
from ddpfix.replicas.replica import Isolated
from ddpfix.reporting import Reporter


def scatter_of(count=2, split=None, **kwargs):
    return Scatter(Arguments((), kwargs, ()), split or {}, count)


def chunks_of(scatter):
    model, patcher, cpu = nn.Identity(), Patcher(Reporter("Identity"), ()), torch.device("cpu")
    for index in range(len(scatter.sizes)):
        root = isolated_copy(model, cpu, {}, as_parameters=False)
        yield scatter.chunk(index, patcher.repair(root, cpu, patcher.locate(model), Isolated()))[1]


@pytest.mark.parametrize(
    ("samples", "gpus", "sizes"),
    [(6, 2, (3, 3)), (7, 3, (3, 2, 2)), (2, 4, (1, 1)), (1, 2, (1,)), (0, 2, ())],
)
def test_chunks_are_as_even_as_they_can_be(samples, gpus, sizes):
    assert scatter_of(gpus, x=torch.ones(samples, 5)).sizes == sizes


def test_only_what_has_the_batchs_length_is_divided():
    scatter = scatter_of(
        x=torch.ones(4, 3),
        table=torch.ones(3, 4),
        scale=torch.tensor(2.0),
        names=list("abcd"),
        ids=np.arange(4),
    )
    assert scatter.dims == {"x": 0, "names": 0, "ids": 0}


def test_a_tensor_of_length_one_before_the_batch_is_not_the_batch():
    assert scatter_of(step=torch.ones(1), x=torch.ones(4, 3)).dims == {"x": 0}


def test_a_list_of_fields_is_opened_and_a_list_of_samples_is_not():
    assert scatter_of(pair=[torch.ones(4, 3), torch.ones(4)]).dims == {"pair.0": 0, "pair.1": 0}
    assert scatter_of(rows=[torch.ones(4, 3), torch.ones(2, 3)]).dims == {"rows": 0}


def test_an_override_reaches_the_parts_of_what_it_names():
    state = torch.ones(2, 4, 3), torch.ones(2, 4, 3)
    scatter = scatter_of(
        split={"x": 1, "state": 1, "mask": None}, x=torch.ones(5, 4), state=state, mask=torch.ones(4)
    )
    assert (scatter.dims, scatter.is_guess) == ({"x": 1, "state.0": 1, "state.1": 1}, False)


@pytest.mark.parametrize(
    ("split", "text"), [({"x": 0, "y": 0}, "`y` along dim 0, of length 3"), ({"x": 2}, "dim 2")]
)
def test_an_override_that_does_not_fit_is_named(split, text):
    with pytest.raises(ValueError, match=text):
        scatter_of(split=split, x=torch.ones(4, 2), y=torch.ones(3))


def test_chunks_keep_types_and_identity_and_leave_the_arguments_alone():
    @dataclass
    class Batch:
        x: torch.Tensor
        names: list

    x = torch.arange(5.0)
    first, second = chunks_of(scatter_of(batch=Batch(x, list("abcde")), again=x))
    assert (first["batch"].x.tolist(), first["batch"].names) == ([0, 1, 2], ["a", "b", "c"])
    assert (second["batch"].x.tolist(), second["batch"].names) == ([3, 4], ["d", "e"])
    assert second["again"] is second["batch"].x
    first["again"].zero_()
    assert x.tolist() == [0, 1, 2, 3, 4]


def test_structure_ignores_lengths_and_sees_an_uneven_split():
    def structure(*shape):
        return scatter_of(x=torch.ones(shape)).structure

    assert structure(4, 3) == structure(8, 5)
    assert len({structure(4, 3), structure(5, 3), structure(2, 3), structure(4, 3, 1)}) == 4
