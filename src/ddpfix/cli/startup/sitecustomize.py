"""Enters a simulation, and starts to record for `verify`, as soon as this process has imported torch.

One that never does pays nothing.
"""

import atexit
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_VISIBLE = "" if "DDPFIX_SIMULATED_GPUS" in os.environ else os.environ.get("CUDA_VISIBLE_DEVICES", "")


class _AfterImportOfTorch:
    """An import hook that runs torch's own loader, removes itself and then enters the simulation."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "torch":
            return None
        # Libraries ask for the spec just to see whether torch is there, so this may run more than once.
        others = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            self._loader: Any = spec.loader
            spec.loader = self  # type: ignore[assignment]
        return spec

    def create_module(self, spec: ModuleSpec) -> ModuleType | None:
        return None

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        os.environ["CUDA_VISIBLE_DEVICES"] = (
            _VISIBLE  # scripts often choose their GPUs just before the import
        )
        self._loader.exec_module(module)
        sys.meta_path.remove(self)
        if "DDPFIX_SIMULATED_GPUS" in os.environ:
            _simulate()
        if "DDPFIX_VERIFY_FOLDER" in os.environ:
            importlib.import_module("ddpfix.verification.scripts.recorder").start()


def _simulate() -> None:
    simulator = importlib.import_module("ddpfix.simulator")
    until_exit = contextlib.ExitStack()
    gpus, memory = os.environ["DDPFIX_SIMULATED_GPUS"], os.environ.get("DDPFIX_SIMULATED_MEMORY")
    try:
        until_exit.enter_context(simulator.simulate(int(gpus), memory or None))
    except (RuntimeError, ValueError) as error:
        print(f"ddpfix: error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    atexit.register(until_exit.close)


def _run_shadowed_sitecustomize() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ImportError:
        pass
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    # Another installation of Python, which the script may call, has no ddpfix.
    if os.environ.get("DDPFIX_STARTUP_PREFIX") == sys.prefix:
        sys.meta_path.insert(0, _AfterImportOfTorch())
    _run_shadowed_sitecustomize()
