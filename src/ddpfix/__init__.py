"""Make a model that trains on one device train to the same weights on several.

    model = ddpfix.prepare(model)

The names in `__all__` are the public surface. Submodules are not.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

__version__ = "0.2.0"
__all__ = [
    "Finding",
    "Report",
    "Verdict",
    "diagnose",
    "gather",
    "load_checkpoint",
    "mean",
    "prepare",
    "rank",
    "report",
    "restore",
    "save",
    "shard",
    "simulate",
    "verify",
]

if _TYPE_CHECKING:
    from .api import prepare, report, restore
    from .checkpoints import load_checkpoint
    from .diagnosis import diagnose
    from .reporting import Finding, Report
    from .script.gather import gather
    from .script.mean import mean
    from .script.rank import rank
    from .script.save import save
    from .script.shard import shard
    from .simulator import simulate
    from .verification import Verdict, verify
else:
    # Imported on first use: `ddpfix --help` needs no torch, and `prepare` needs no simulator.
    _HOMES = {
        "Finding": "reporting",
        "Report": "reporting",
        "Verdict": "verification",
        "diagnose": "diagnosis",
        "gather": "script.gather",
        "load_checkpoint": "checkpoints",
        "mean": "script.mean",
        "prepare": "api",
        "rank": "script.rank",
        "report": "api",
        "restore": "api",
        "save": "script.save",
        "shard": "script.shard",
        "simulate": "simulator",
        "verify": "verification",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(_import_module(f".{_HOMES[name]}", __name__), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
