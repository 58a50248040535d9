"""Counts the work that each device does, for tests that must see a batch being split."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from ..batch import trial
from ..reporting.locations import stack
from .patching import MonkeyPatches
from .tags import tensors_in

_HEAVY_OPERATIONS = frozenset(
    """
    linear bilinear matmul __matmul__ __rmatmul__ mm bmm mv addmm addmv addbmm baddbmm einsum tensordot
    conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding embedding_bag
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    scaled_dot_product_attention multi_head_attention_forward
    """.split()
)


class _CountWork(TorchFunctionMode):
    """Counts heavy operations by the device of their result. All threads share one instance."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _HEAVY_OPERATIONS and not _is_in_trial():
            for output in tensors_in([result])[:1]:
                with self._lock:
                    self.counts[str(output.device)] += 1
        return result


def _is_in_trial() -> bool:
    return any(frame.f_globals.get("__package__") == trial.__name__ for frame in stack())


@contextmanager
def count_work() -> Iterator[Counter[str]]:
    """Count the matrix products, convolutions and lookups of forward passes, by device name.

    The work of ddpfix's trials is left out, since a trial uses every GPU even if the call then runs whole.
    It covers threads started in the block, and does not depend on the GPUs being simulated. If they
    are, enter `simulate` first.

        with count_work() as work:
            model(batch)
        assert work["cuda:0"] and work["cuda:1"]
    """
    mode = _CountWork()
    with MonkeyPatches() as patches, mode:
        patches.enter_in_new_threads(lambda: mode)
        yield mode.counts
