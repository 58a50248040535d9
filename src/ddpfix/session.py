"""One prepared model's state, and the choice of an engine for each of its calls."""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .compiling import uncompiled
from .engines import frameworks
from .engines.distributed import DDP_INTERFACE, DistributedEngine
from .engines.distributed.rules import IDLE_GPUS
from .engines.moving import device_of, move_model
from .engines.parallel import ForeignReplicas, ParallelEngine
from .engines.parallel.foreign import SEAT
from .engines.parallel.running import is_in_replica
from .obstacles import Obstacle, find_obstacle
from .options import Options
from .patching import Patcher
from .reporting import Journal
from .torch_private.modules import CALL, is_tracing, is_transformed
from .trees import map_tensors, tensors_in
from .wrapping import plain_class, unwrap, wrap

Run = Callable[..., Any]


class Session:
    """It holds the model weakly, so that deleting the model frees it."""

    def __init__(self, model: nn.Module, options: Options) -> None:
        self.options = options
        self.model = weakref.ref(model, lambda _: self.close())
        self.journal = Journal(type(model).__name__, strict=options.strict)
        self.patcher = Patcher(self.journal, options.skip)
        self._parallel = ParallelEngine(options, self.journal, self.patcher)
        self._foreign = ForeignReplicas(self.journal, self.patcher, options.skip)
        self._distributed: DistributedEngine | None = None
        self._obstacle: Obstacle | None = None
        self._local = threading.local()
        self._watched: set[object] = set()
        self._has_company = False
        self._is_closed = False

    def open(self, model: nn.Module, *, ddp: nn.Module | None = None, is_copy: bool = False) -> None:
        """All or nothing: whatever can fail comes before the first change, or undoes itself."""
        self.journal.quiet = is_copy
        self._obstacle = find_obstacle(model)
        if self._obstacle is None:
            self.patcher.inspect(model)
        else:
            self.journal.add(self._obstacle.finding())
        self.journal.quiet = False
        wrap(model, self)
        try:
            self._start_engines(model, ddp, is_copy)
        except BaseException:
            self.close()
            raise

    def _start_engines(self, model: nn.Module, ddp: nn.Module | None, is_copy: bool) -> None:
        options = self.options
        if options.strategy in ("auto", "ddp") and (self._obstacle is None or self._obstacle.is_whole):
            self._distributed = DistributedEngine(model, options, self.journal)
            if ddp is not None:
                self._distributed.adopt(ddp)
            self._distributed.attach(is_copy=is_copy)
            self._has_company = self._distributed.in_charge()
        if self._has_company or self._obstacle is not None or options.strategy == "none" or is_copy:
            return
        home = device_of(model)
        if options.device_ids:
            move_model(model, torch.device("cuda", options.device_ids[0]))
        elif options.strategy != "auto" and torch.cuda.is_available() and home and home.type == "cpu":
            move_model(model, torch.device("cuda", torch.cuda.current_device()))
        self._has_company = self._may_split() and torch.cuda.device_count() > 1
        self._describe(self._gpus(device_of(model)))

    def close(self) -> None:
        self._is_closed = True
        if self._distributed is not None:
            self._distributed.close()
        self.patcher.close()
        if (model := self.model()) is not None:
            unwrap(model)

    def recipe(self, *, is_copy: bool) -> Callable[[nn.Module], nn.Module]:
        return functools.partial(_prepared_again, self.options, is_copy)

    def attribute(self, name: str) -> Any:
        if name not in DDP_INTERFACE or self._distributed is None:
            raise AttributeError(name)
        return getattr(self._distributed, name)

    def is_passive(self) -> bool:
        return not self._has_company and not (dist.is_available() and dist.is_initialized())

    def replicated(self, model: nn.Module, replica: nn.Module) -> None:
        if is_in_replica() or model is not self.model() or self._obstacle is not None:
            unwrap(replica)
        else:
            self._foreign.seat(model, replica)

    def call(self, model: nn.Module, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, is_outermost = self._choose(model, name, (args, kwargs), torch.compiler.is_compiling())
        if not is_outermost:
            return run(*args, **kwargs)
        try:
            return run(*args, **kwargs)
        finally:
            self._leave()

    @uncompiled
    def _leave(self) -> None:
        self._local.is_inside = False

    @uncompiled
    def _choose(self, model: nn.Module, name: str, arguments: Any, is_compiled: bool) -> tuple[Run, bool]:
        """What to call, and whether calls that it makes to the model are then left alone."""
        plain = functools.partial(_call_plainly, model, name)
        if SEAT in model.__dict__:
            return functools.partial(self._on_foreign_replica, model, plain), False
        if model is not self.model() or self._is_closed or getattr(self._local, "is_inside", False):
            return plain, False
        is_forward = name in ("forward", CALL)
        if is_in_replica() or is_tracing() or not (is_forward or any(True for _ in tensors_in(arguments))):
            return plain, False
        if self._obstacle is not None:
            self._look_past_obstacle(model)
        on_one_device = functools.partial(self._on_one_device, model, name, plain, is_compiled)
        if self._distributed is not None and self._distributed.in_charge():
            self._has_company = True
            run = functools.partial(self._on_rank, functools.partial(on_one_device, True), is_forward)
        elif self._obstacle is not None:
            return plain, False
        else:
            run = functools.partial(on_one_device, False)
            gpus = self._place(model, arguments)
            if len(gpus) > 1 and not is_forward and name != "generate":
                return run, False
            if len(gpus) > 1 and is_forward:
                whole = functools.partial(_on_gpu, gpus[0], run)
                run = functools.partial(_in_parallel, self._parallel, model, name, whole, gpus, is_compiled)
        self._local.is_inside = True
        return run, True

    def _on_foreign_replica(self, replica: nn.Module, plain: Run, /, *args: Any, **kwargs: Any) -> Any:
        return self._foreign.call(replica, functools.partial(plain, *args, **kwargs), args, kwargs)

    def _on_rank(self, run: Run, is_forward: bool, /, *args: Any, **kwargs: Any) -> Any:
        assert self._distributed is not None
        return self._distributed.call(run, args, kwargs, is_forward=is_forward)

    def _on_one_device(
        self,
        model: nn.Module,
        name: str,
        plain: Run,
        is_compiled: bool,
        is_rank: bool,
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        guard = self._guard(model, name, (args, kwargs), is_compiled, is_rank)
        return plain(*args, **kwargs) if guard is None else guard.run(plain, args, kwargs)

    @uncompiled
    def _guard(self, model: nn.Module, name: str, arguments: Any, is_compiled: bool, is_rank: bool) -> Any:
        device = device_of(model)
        if device is None or self._obstacle is not None:
            return None
        if is_rank and device not in self._watched:
            self._watched.add(device)
            self.patcher.settle_on_rank(model, device)
        if device.type != "cuda" or is_compiled:
            return None
        # The first call of each kind is watched for strays that the bytecode does not show.
        kind = name, model.training, any(not each.is_cuda and each.dim() for each in tensors_in(arguments))
        is_first = kind not in self._watched
        self._watched.add(kind)
        if self.patcher.needs_guard(model, name, is_replicated=False) or is_first:
            return self.patcher.guard(model, device, None, owns_one_gpu=is_rank)
        return None

    def _look_past_obstacle(self, model: nn.Module) -> None:
        """Weights on `meta` may have been loaded since."""
        if self._distributed is None and "obstacle" not in self._watched:
            self._watched.add("obstacle")
            self._obstacle = find_obstacle(model)
            if self._obstacle is None:
                self.journal.note(
                    "By its first call the model was whole on one device, so it was prepared then."
                )
                self.patcher.inspect(model)
                self._start_engines(model, None, is_copy=False)

    def _place(self, model: nn.Module, arguments: Any) -> list[torch.device]:
        """A model on the CPU follows its inputs. Gives the GPUs for this call."""
        home = device_of(model)
        if (
            self.options.strategy == "none"
            or home is None
            or (home.type == "cpu" and not torch.cuda.is_available())
        ):
            return []
        if home.type == "cpu":
            home = next((each.device for each in tensors_in(arguments) if each.is_cuda), None)
            if home is None or find_obstacle(model) is not None:
                self._mention_idle_gpus()
                return []
            move_model(model, home)
        gpus = self._gpus(home)
        if len(gpus) > 1 and self.options.strategy == "auto" and not self.options.device_ids:
            gpus = gpus[:1] if frameworks.chose_one_device(model) else gpus
        if len(gpus) > 1 and is_transformed():
            return gpus[:1]
        self._describe(gpus)
        return gpus

    def _may_split(self) -> bool:
        strategy = self.options.strategy
        return strategy == "dp" or (strategy == "auto" and not frameworks.is_one_rank())

    def _gpus(self, home: torch.device | None) -> list[torch.device]:
        if home is None or home.type != "cuda":
            return []
        indices = (self.options.device_ids or range(torch.cuda.device_count())) if self._may_split() else ()
        return [home, *(torch.device("cuda", index) for index in indices if index != home.index)]

    def _describe(self, gpus: list[torch.device]) -> None:
        if len(gpus) > 1:
            self.journal.engine, self.journal.devices = "DataParallel", f"{len(gpus)} GPUs"

    def _mention_idle_gpus(self) -> None:
        if torch.cuda.device_count() > 1 and IDLE_GPUS.name not in self.options.skip:
            problem = "The model and its inputs are on the CPU, and the GPUs stay idle."
            self.journal.add(IDLE_GPUS.finding(problem=problem, action="it runs on the CPU."))


def _call_plainly(model: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(plain_class(model), name)(model, *args, **kwargs)


@uncompiled
def _in_parallel(engine: ParallelEngine, /, *args: Any, **kwargs: Any) -> Any:
    return engine.call(*args, **kwargs)


def _on_gpu(device: torch.device, run: Run, /, *args: Any, **kwargs: Any) -> Any:
    """Beside tensors on a GPU, those on the CPU are there on purpose: sequence lengths."""
    is_any_on_gpu = any(each.is_cuda for each in tensors_in((args, kwargs)))
    args, kwargs = map_tensors(
        lambda each: each.to(device) if each.is_cuda or not is_any_on_gpu else each, (args, kwargs)
    )
    return run(*args, **kwargs)


def _prepared_again(options: Options, is_copy: bool, model: nn.Module) -> nn.Module:
    Session(model, options).open(model, is_copy=is_copy)
    return model
