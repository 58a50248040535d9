"""Seeing which devices did work."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from .patching import Patches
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
    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()
        self._lock = threading.Lock()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if getattr(func, "__name__", None) in _HEAVY_OPERATIONS:
            for output in tensors_in([result])[:1]:
                with self._lock:
                    self.counts[str(output.device)] += 1
        return result


@contextmanager
def count_work() -> Iterator[Counter[str]]:
    """Count the matrix products, convolutions and lookups of forward passes, by device name.

    It covers threads started in the block, and does not depend on the GPUs being simulated. If they
    are, enter `simulate` first.

        with count_work() as work:
            model(batch)
        assert work["cuda:0"] and work["cuda:1"]
    """
    mode = _CountWork()
    with Patches() as patches, mode:
        patches.enter_in_new_threads(lambda: mode)
        yield mode.counts
