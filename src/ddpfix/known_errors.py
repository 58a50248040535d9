"""The errors of stock PyTorch that ddpfix explains. `ddpfix rules` and the README both show this table."""

import re
from dataclasses import dataclass

_SHORTEST_FRAGMENT = 10


@dataclass(frozen=True)
class KnownError:
    """An error of stock PyTorch on several GPUs, and the findings that can be its cause."""

    message: str  # as people quote it
    pattern: str  # matches each wording that torch has for it, in a whole traceback too
    rules: tuple[str, ...]  # by name, the likeliest first
    outcome: str  # what happens under ddpfix

    def matches(self, text: str) -> bool:
        """Whether `text` holds this error, or is a part of its message."""
        words = " ".join(text.split()).lower()
        is_fragment = len(words) >= _SHORTEST_FRAGMENT and words in self.message.lower()
        return is_fragment or re.search(self.pattern, words, re.IGNORECASE) is not None


KNOWN_ERRORS = (
    KnownError(
        "StopIteration: Caught StopIteration in replica 0 on device 0",
        r"\bStopIteration\b",
        ("dtype-probe",),
        "Each replica lists its own parameters.",
    ),
    KnownError(
        "Expected all tensors to be on the same device, but found at least two devices",
        "Expected all tensors to be on the same device|indices should be either on cpu or on the same device"
        r"|Input type \(\S+\) and weight type \(\S+\) should be the same",
        ("stray-tensor", "captured-submodule", "unregistered-module", "split-argument", "model-on-other-gpu"),
        "Replicas use their own submodules, and stray tensors move to the input's device.",
    ),
    KnownError(
        "arguments are located on different GPUs",
        "arguments are located on different GPUs",
        ("captured-submodule", "stray-tensor", "model-on-other-gpu", "batch-on-other-gpu"),
        "Replicas use their own weights, and a model or batch on another rank's GPU is moved.",
    ),
    KnownError(
        "Duplicate GPU detected",
        "Duplicate GPU detected",
        ("model-on-other-gpu",),
        "Each rank's model moves to that rank's GPU.",
    ),
    KnownError(
        "Expected to have finished reduction in the prior iteration before starting a new one",
        "Expected to have finished reduction|which did not receive grad for rank",
        ("unused-parameter",),
        "Unused parameters need no flag, and are named.",
    ),
    KnownError(
        "Expected to mark a variable ready only once",
        "mark a variable ready only once|has been marked as ready twice",
        ("used-outside-forward", "reentrant-backward"),
        "It trains right. The report names the parameter and the line of its second use.",
    ),
    KnownError(
        "'DataParallel' object has no attribute",
        "DataParallel'? object has no attribute",
        (),
        "There is no wrapper: the model is still yours. Trainer's and Accelerate's wrappers pass the name on "
        "to it.",
    ),
    KnownError(
        'Unexpected key(s) in state_dict: "module.',
        r"""(Unexpected|Missing) key\(s\) in state_dict: ["']?module\.""",
        (),
        "Keys keep their names, and `load_checkpoint` opens old files.",
    ),
    KnownError(
        "'lengths' argument should be a 1D CPU int64 tensor",
        "should be a 1D CPU int64 tensor",
        ("stray-tensor",),
        "Lengths stay on the CPU.",
    ),
    KnownError(
        "grad can be implicitly created only for scalar outputs",
        "implicitly created only for scalar outputs",
        ("joined-result",),
        "A loss comes back as the one-device scalar.",
    ),
    KnownError(
        "Input tensor at index 1 has invalid shape",
        r"Input tensor at index \d+ has invalid shape|Gather got an input of invalid size",
        ("joined-result",),
        "Outputs padded to different lengths are joined.",
    ),
    KnownError(
        "Watchdog caught collective operation timeout",
        r"collective operation timeout|NCCL timeout|Timed out waiting \d+ ?ms for (send|recv)|^(a )?hangs?$",
        ("unused-parameter", "buffers-out-of-step", "skipped-batches"),
        "Nothing hangs because branches differ between ranks. A rank that never arrives is named.",
    ),
)
