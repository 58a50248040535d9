"""Turns TF32 off for a trial, so that float32 has one tolerance on every machine."""

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """The settings are process-wide. Another thread's work only gets more precise for the moment."""
    cudnn = torch.backends.cudnn
    operators = (torch.backends.cuda.matmul, getattr(cudnn, "conv", None), getattr(cudnn, "rnn", None))
    # torch 2.9 added `fp32_precision`. Reading an older flag raises if the script has used both kinds.
    newer = [each for each in operators if hasattr(each, "fp32_precision")]
    with contextlib.ExitStack() as undo:
        for each in newer:
            undo.callback(setattr, each, "fp32_precision", each.fp32_precision)  # type: ignore[union-attr]
        with contextlib.suppress(RuntimeError):
            if (precision := torch.get_float32_matmul_precision()) != "highest":
                undo.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            if cudnn.allow_tf32:
                undo.callback(setattr, cudnn, "allow_tf32", True)
                cudnn.allow_tf32 = False
        for each in newer:
            if each.fp32_precision == "tf32":  # type: ignore[union-attr]
                each.fp32_precision = "ieee"  # type: ignore[union-attr]
        yield
