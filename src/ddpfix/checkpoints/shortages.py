"""Tell a lack of memory or disk space from a fault in the file."""

import errno
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

# torch and safetensors report a failed allocation or mapping only in the text of their own errors.
_NO_MEMORY = re.compile(r"(can't|cannot) allocate memory|not enough memory|bad_alloc|allocation failed", re.I)
_NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def naming_shortages(name: str) -> Iterator[None]:
    """Replace any error that began with a lack of memory or disk space by one that says so."""
    callers_error = sys.exc_info()[1]
    try:
        yield
    except Exception as error:
        cause: BaseException | None = error
        while cause is not None and cause is not callers_error:
            if isinstance(cause, OSError) and cause.errno in _NO_SPACE:
                raise OSError(
                    cause.errno,
                    f"Cannot load {name}: there is not enough disk space in {tempfile.gettempdir()} "
                    f"({cause.strerror}). Free some, or set TMPDIR to a folder on a larger disk.",
                ) from cause
            if _is_lack_of_memory(cause):
                raise MemoryError(
                    f"Cannot load {name}: there is not enough memory for its weights beside the model. "
                    "Free some, or raise the process's memory limit."
                ) from cause
            cause = cause.__context__
        raise


def _is_lack_of_memory(error: BaseException) -> bool:
    # Our own errors are of type ValueError, and may quote any text from the file.
    return isinstance(error, MemoryError) or (
        not isinstance(error, ValueError) and _NO_MEMORY.search(str(error)) is not None
    )
