"""Records which lines of forward run, so that a call can be told from another by what it does."""

from collections.abc import Callable, Collection, Hashable, Iterable
from typing import Any, TypeVar

from torch.overrides import TorchFunctionMode

from ..reporting import calling_line
from .bounds import check_operands

Result = TypeVar("Result")
CodePath = frozenset[Hashable]


class PathRecorder(TorchFunctionMode):
    """The set of torch operations that one call makes, each with its line. Its replicas share one recorder.

    Sizes and the number of turns of a loop do not change the set. Another branch does. Where a split call
    may leave the `tried` paths, the operations off those paths get their indices checked first.
    """

    def __init__(
        self, on_finish: Callable[[CodePath], object] = id, tried: Collection[CodePath] | None = None
    ) -> None:
        super().__init__()
        self._on_finish, self._tried = on_finish, tried
        self._operations: set[Hashable] = set()

    def run(self, forward: Callable[[], Result]) -> Result:
        with self:
            return forward()

    def finish(self, draws: Iterable[Hashable] = ()) -> CodePath:
        """Call it once every replica has returned, and before anything is written. `on_finish` may raise."""
        path = frozenset(self._operations).union(draws)
        self._on_finish(path)
        return path

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name != "__get__":
            dim = kwargs.get("dim")
            operation = name, calling_line(), dim if type(dim) is int else None
            self._operations.add(operation)
            if self._tried is not None and not any(operation in path for path in self._tried):
                check_operands(name, args, kwargs)
        return func(*args, **kwargs)
