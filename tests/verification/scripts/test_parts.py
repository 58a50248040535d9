"""The parts of `ddpfix verify` that need no process."""

import pytest
import torch

from ddpfix.reporting import Location
from ddpfix.verification.fingerprints import fingerprint
from ddpfix.verification.scripts.events import FileWritten, Iteration, LayerCall, StepCalls
from ddpfix.verification.scripts.files import FilesSetAside
from ddpfix.verification.scripts.layers import first_difference, has_other_samples
from ddpfix.verification.scripts.loaders import _one_device_batch, whole_batches


@pytest.mark.parametrize(
    ("by_rank", "own", "expected"),
    [
        ([[[0, 2], [4]], [[1, 3], [0]]], [2, 3], [4]),  # a DistributedSampler fills up with the first sample
        ([[[7, 7], [7]], [[1, 3], [5]]], [2, 3], [7, 5]),  # drawn with replacement
        ([[[7, 7], [5]], [[1, 3], [5]]], [5], [5]),
        ([[[0, 1], [2, 3]]] * 2, [9, 9], [2, 3]),  # every rank has the same batch
    ],
)
def test_the_last_batch_of_one_device(by_rank, own, expected):
    whole = whole_batches([Iteration(2, batches) for batches in by_rank])
    assert _one_device_batch(own, whole, 1) == expected


def forwards(inputs, *outputs):
    inputs = [[[value] for value in inputs]]
    calls = [
        LayerCall("Linear", str(index), [[[each] for each in rows]], inputs)
        for index, rows in enumerate(outputs)
    ]
    return StepCalls({"cuda:0": calls}, [inputs])


def test_the_first_layer_that_differs_whatever_the_order_and_the_repeats():
    reference, first = (
        forwards([1, 2, 3], [1.0, 2.0, 3.0], [4.0, 5.0, 6.0]),
        forwards([1, 3], [1.0, 3.0], [4.0, 6.0]),
    )
    assert first_difference(reference, [first, forwards([2, 1], [2.0, 1.0], [5.0, 4.0])]) is None
    layer, has_other_inputs = first_difference(reference, [first, forwards([2], [2.0], [5.1])])
    assert (layer.name, has_other_inputs) == ("1", False)
    layer, has_other_inputs = first_difference(reference, [first, forwards([8], [2.5], [5.0])])
    assert (layer.name, has_other_inputs) == ("0", True)


@pytest.mark.parametrize(
    ("whole", "expected"),
    [
        ([[1, 2], [3, 4]], True),  # each rank draws its own batch, and one GPU only the first rank's
        ([[1, 2, 5, 6], [3, 4, 7, 8]], False),  # time-major
    ],
)
def test_token_ids_are_the_same_samples_only_if_one_gpu_had_every_ranks(whole, expected):
    by_rank = [StepCalls(inputs=[[rows]]) for rows in ([[1, 2], [3, 4]], [[5, 6], [7, 8]])]
    assert has_other_samples(StepCalls(inputs=[[whole]]), by_rank) == expected


def test_only_what_the_scripts_own_code_made_is_set_aside_and_nothing_is_lost(tmp_path):
    own, library = Location("train.py", 1), Location("/env/site-packages/hub.py", 1)
    runs, names = tmp_path / "runs", ("runs/best.pt", "runs/last.pt", "older.pt", "cache.bin")
    runs.mkdir()
    for name in names:
        (tmp_path / name).write_text("first")
    writes = [FileWritten(str(runs), True, False, own)]
    writes += [
        FileWritten(str(tmp_path / each), "older" not in each, True, library if "cache" in each else own)
        for each in names
    ]
    (tmp_path / "aside").mkdir()
    set_aside = FilesSetAside(tmp_path / "aside")
    set_aside.add(writes)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["aside", "cache.bin", "older.pt"]
    runs.mkdir()
    (runs / "last.pt").write_text("second")
    set_aside.put_back()
    assert [(tmp_path / name).read_text() for name in names] == ["first", "second", "first", "first"]


def test_an_older_file_that_the_script_renamed_is_not_set_aside(tmp_path):
    own, renamed = Location("train.py", 1), tmp_path / "data.csv"
    renamed.write_text("the only copy")
    removal = FileWritten(str(tmp_path / "raw.csv"), False, False, own, is_removed=True)
    FilesSetAside(tmp_path).add([removal, FileWritten(str(renamed), True, False, own)])
    assert renamed.exists()


@pytest.mark.parametrize("width", [1024, 768, 7])
def test_a_fingerprint_keeps_the_size_of_an_outer_product(width):
    for seed in range(20):
        torch.manual_seed(seed)
        gradient = torch.randn(512, 1) * torch.randn(width)
        assert 0.5 < torch.tensor(fingerprint(gradient)).norm() / gradient.norm() < 2
