"""Lines of the user's code, and how to tell them from torch's and ours."""

import ast
import contextlib
import linecache
import os
import sys
import sysconfig
import threading
import traceback
from collections import deque
from collections.abc import Iterator
from functools import cache
from importlib.util import find_spec
from types import FrameType
from typing import NamedTuple


class Location(NamedTuple):
    """One line of a source file."""

    file: str
    line: int

    @property
    def source(self) -> str:
        """The text of the line, or nothing for code without source."""
        return linecache.getline(self.file, self.line).strip()


def _package_folder(name: str) -> str:
    spec = find_spec(name)
    return os.path.dirname(spec.origin) + os.sep if spec and spec.origin else os.devnull


_TORCH_AND_DDPFIX = (_package_folder("torch"), _package_folder("ddpfix"), "<frozen ", "<ddpfix ")
_ENTERS_AUTOGRAD = "_engine_run_backward"  # both `backward` and `grad` go through this function of torch's
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
_INSTALL_FOLDERS = (f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}")


@cache
def is_installed(file: str) -> bool:
    """Whether the file belongs to an installed package."""
    return any(folder in file for folder in _INSTALL_FOLDERS)


@cache
def installed_package(file: str) -> str | None:
    """The top-level package or module that an installed file belongs to. None for any other file."""
    return shortened(file).partition(os.sep)[0] if is_installed(file) else None


@cache
def is_torch_or_stdlib(file: str) -> bool:
    """Whether the file is torch's, Python's or ours, so that no fault of a model lies in it."""
    return file.startswith(_TORCH_AND_DDPFIX) or (
        file.startswith(_STANDARD_LIBRARY) and not is_installed(file)
    )


def stack(innermost: FrameType | None = None) -> Iterator[FrameType]:
    """A thread's frames, innermost first. By default, this thread's."""
    frame: FrameType | None = innermost or sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def calling_line(innermost: FrameType | None = None) -> Location | None:
    """The innermost line on this thread's stack that the user or a third party wrote.

    On one of autograd's threads there may be none. Then it is the line that started the backward pass.
    """
    for frame in stack(innermost):
        code = frame.f_code
        # Somebody's dispatch mode only passes the operation on.
        if not is_torch_or_stdlib(code.co_filename) and code.co_name != "__torch_function__":
            return Location(code.co_filename, frame.f_lineno)
    caller = (
        None if innermost or _is_started_by_python(threading.get_ident(), frame) else _caller_of_backward()
    )
    return caller and calling_line(caller[1])


def users_line() -> Location | None:
    """Like `calling_line`, but it passes over installed packages, such as the framework that trains."""
    for frame in stack():
        file = frame.f_code.co_filename
        if not is_torch_or_stdlib(file) and not is_installed(file):
            return Location(file, frame.f_lineno)
    line = calling_line()
    return None if line is None or is_installed(line.file) else line


def script_thread() -> int:
    """The id of this thread, or on one of autograd's threads, of the thread that waits for it."""
    outermost = deque(stack(), maxlen=1)[0]
    caller = None if _is_started_by_python(threading.get_ident(), outermost) else _caller_of_backward()
    return caller[0] if caller else threading.get_ident()


def _is_started_by_python(thread: int, outermost: FrameType) -> bool:
    return thread == threading.main_thread().ident or outermost.f_globals.get("__name__") == "threading"


def _caller_of_backward() -> tuple[int, FrameType] | None:
    """The thread that has started a backward pass, and its frame that entered autograd's engine."""
    innermost = sys._current_frames()
    del innermost[threading.get_ident()]  # this frame and its locals would form a cycle
    for thread, frame in innermost.items():
        frames = list(stack(frame))
        entries = [each for each in frames if each.f_code.co_name == _ENTERS_AUTOGRAD]
        if entries and _is_started_by_python(thread, frames[-1]):
            return thread, entries[-1]
    return None


def quoted(line: Location | None) -> str:
    """A line for the middle of a sentence."""
    if line is None:
        return "an unknown line"
    return f"{shortened(line.file)}:{line.line}" + (f" (`{line.source}`)" if line.source else "")


def position_of_thread(thread: int) -> tuple[str, str | None]:
    """Another thread's line, and the collective of torch's that it is in, if it is in one."""
    innermost, collective = sys._current_frames().get(thread), None
    if innermost is None:
        return quoted(None), None
    for frame in stack(innermost):
        module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == "torch.distributed.distributed_c10d":
            collective = f"torch.distributed.{name}"
        elif module == "torch.nn.modules._functions":
            collective = "that of SyncBatchNorm"
        elif not is_torch_or_stdlib(frame.f_code.co_filename):
            break
    return quoted(calling_line(innermost)), collective


def enclosing_block(text: str) -> Location | None:
    """The innermost running `with` statement of this thread whose heading contains `text`."""
    for frame in stack():
        file = frame.f_code.co_filename
        source = "" if is_torch_or_stdlib(file) else "".join(linecache.getlines(file))
        if text not in source:
            continue
        with contextlib.suppress(SyntaxError):
            for node in reversed(list(ast.walk(ast.parse(source)))):
                is_running = isinstance(node, ast.With) and node.lineno <= frame.f_lineno <= (
                    node.end_lineno or 0
                )
                if is_running and any(text in ast.unparse(item) for item in node.items):  # type: ignore[attr-defined]
                    return Location(file, node.lineno)  # type: ignore[attr-defined]
    return None


def line_of(error: BaseException) -> Location | None:
    """The innermost line of an error's traceback that the user or a third party wrote."""
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not is_torch_or_stdlib(frame.f_code.co_filename):
            return Location(frame.f_code.co_filename, line)
    return None


def shortened(file: str) -> str:
    """The path from site-packages or from the working folder."""
    for folder in _INSTALL_FOLDERS:
        if folder in file:
            return file.rpartition(folder)[2]
    return file.removeprefix(os.getcwd() + os.sep)
