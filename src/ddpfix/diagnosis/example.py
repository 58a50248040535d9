"""Runs the user's example on an isolated replica, and records what only a run shows."""

import contextlib
import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from ..batch import advice
from ..batch.draws import CallDraws, DrawPlan, ReplicaDraws, Site
from ..batch.plan import RunWhole, Verified
from ..batch.scatter import Arguments, Scatter
from ..batch.trial.stock_faults import line_of_forward
from ..batch.trial.trial import run_trial
from ..grad_sync.dry_run import dry_run
from ..options import Options
from ..patches.lost_state import LostState
from ..patches.patcher import Patcher
from ..replicas.building import isolated_copy
from ..replicas.replica import Isolated, Replica, in_replica, making_replicas
from ..replicas.shared_state import SharedState
from ..replicas.writes import ARGUMENT_PREFIX
from ..reporting import Reporter
from ..torch_private.modules import BACKWARD_HOOK_TABLES, IS_REPLICA, is_lazy
from ..utils.devices import device_of
from ..utils.random_state import DeviceRandomState
from ..utils.trees import map_tensors, tensors_in
from ..wrapping import without_compiled_wrappers
from .emulated_placement import EmulatedPlacement
from .forking import FORK_WARNING

_EXAMPLE_FAILED = (
    "ddpfix: this came from running `example`, which is a tensor, a tuple of arguments, a mapping of "
    "keyword arguments, or a function that takes the model and returns a loss."
)


def try_example(
    model: nn.Module, example: Any, patcher: Patcher, reporter: Reporter, options: Options
) -> None:
    home = device_of(model) or torch.device("cpu")
    gpus = [
        torch.device("cuda", index)
        for index in range(torch.cuda.device_count() * torch.cuda.is_initialized())
    ]
    state = DeviceRandomState([torch.device("cpu"), *gpus])
    try:
        with in_replica(), torch.inference_mode(False), without_compiled_wrappers(model):
            shared = SharedState(patcher.locate(model))
            try:
                call, twin = _run(shared, _as_function(example, model), home, patcher, reporter)
            finally:
                shared.restore()
            if (
                call is not None
                and not any(map(is_lazy, model.parameters()))
                and not _try_splitting(model, call, home, patcher, reporter, options, is_first=True)
            ):
                # `prepare` would run this call whole and try again. The copy has had that call.
                again = Patcher(reporter, options.skip)
                _try_splitting(twin.root, call, home, again, reporter, options, is_first=False)
            for step in twin.cycle_breakers:
                step()
    except Exception as error:
        if hasattr(error, "add_note"):
            error.add_note(_EXAMPLE_FAILED)
        raise
    finally:
        state.restore()
        if any(parameter.requires_grad for parameter in model.parameters()):
            FORK_WARNING.expect_fork()


def _as_function(example: Any, model: nn.Module) -> Callable[[nn.Module], Any]:
    if callable(example):
        return example
    readings: list[Any] = [((example,), {})]
    if isinstance(example, Mapping):
        readings.insert(0, ((), dict(example)))
    elif isinstance(example, tuple | list):
        readings.insert(0, (tuple(example), {}))
    reading = next((each for each in readings if _fits(model, *each)), readings[0])

    def run(twin: nn.Module) -> Any:
        args, kwargs = _detached(reading)
        return twin(*args, **kwargs)

    return run


def _fits(model: nn.Module, args: Any, kwargs: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _detached(value: Any) -> Any:
    return map_tensors(lambda each: each.detach().requires_grad_(each.requires_grad).clone(), value)


def _run(
    shared: SharedState,
    example: Callable[[nn.Module], Any],
    home: torch.device,
    patcher: Patcher,
    reporter: Reporter,
) -> tuple[Arguments | None, Replica]:
    """Returns the arguments of the example's first call to the model, and the copy that it ran on."""
    model, held_generators = shared.located.model, shared.located.generators()
    # The example draws from copies of these generators, which other threads may be using.
    copied = DrawPlan(shared=frozenset(map(Site, ("random", "numpy.random", *held_generators))))
    draws = ReplicaDraws(CallDraws(torch.device("cpu"), held_generators, copied), 0, home)
    substitutes = {**shared.array_copies(), **draws.substitutes}
    calls: list[Arguments] = []
    with making_replicas():
        twin = isolated_copy(model, home, {}, as_parameters=True)
        replica = patcher.repair(twin, home, shared.located, Isolated(), substitutes)
        placement = EmulatedPlacement(twin, patcher.mismatch_handler(twin))
        for table in (vars(copy) for _, _, copy in replica.modules):
            del table[IS_REPLICA]
            table.update((name, OrderedDict()) for name in BACKWARD_HOOK_TABLES)
    held = (each for each in replica.objects if isinstance(each, torch.Tensor) and not each.is_cuda)
    placement.leave_on_host(
        replica.substitutes.get(id(each), each) for each in held if id(each) not in replica.copies
    )
    guard = patcher.guard(twin, home, replica.operand_substitutes, owns_one_gpu=False)

    def on_call(module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not any(each.is_cuda for each in tensors_in((args, kwargs))) or home.type == "cpu":
            args, kwargs = map_tensors(lambda each: placement.place(each.to(home)), (args, kwargs))
        if not calls:
            calls.append(Arguments.of(model, _detached(args), _detached(kwargs)))
        return args, kwargs

    hook = twin.register_forward_pre_hook(on_call, prepend=True, with_kwargs=True)
    with draws.active(), placement if home.type == "cpu" else contextlib.nullcontext():
        dry_run(twin, lambda: guard.run(functools.partial(example, twin)), reporter)
    hook.remove()
    return calls[0] if calls else None, replica


def _try_splitting(
    model: nn.Module,
    call: Arguments,
    home: torch.device,
    patcher: Patcher,
    reporter: Reporter,
    options: Options,
    *,
    is_first: bool,
) -> bool:
    """False if the call changes the model, so that the next one may go differently."""
    scatter = Scatter(call, options.split, 2)
    if len(scatter.sizes) < 2:
        reporter.note("The example has fewer than two samples, so splitting it was not tried.")
        return True
    with EmulatedPlacement(model, lambda *_: True) if home.type == "cpu" else contextlib.nullcontext():
        plan = run_trial(
            patcher,
            patcher.locate(model),
            "forward",
            [home, home],
            scatter,
            options.gather,
            syncs_batch_norm=options.sync_batch_norm,
        )
    if not isinstance(plan, Verified) and plan.is_provisional and is_first:
        path = plan.path.partition("<")[0] if isinstance(plan, RunWhole) else ""
        if path and not path.startswith(("output", ARGUMENT_PREFIX)) and patcher.keeps_writes:
            problem = (
                f"Forward changes `{path}`. Under DataParallel each replica would do so, from its own chunk."
            )
            action = "such a call runs whole on the first GPU, and the next is tried again."
            reporter.add(LostState.rule.finding("", line_of_forward(model), problem=problem, action=action))
        return False
    scatter = scatter if isinstance(plan, RunWhole) else scatter.with_reading(plan.reading)
    advice.report_and_choose(reporter, model, scatter, plan, options.skip)
    for path in plan.written_paths if isinstance(plan, Verified) else ():
        patcher.on_write(model, path)
    return True
