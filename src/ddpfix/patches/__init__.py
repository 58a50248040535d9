"""One fault to a file, with its detection beside its repair. `patcher.py` applies them to a model."""

from .captured_submodule import CapturedSubmodule
from .dtype_probe import DtypeProbe
from .lost_state import LostState
from .patch import Patch
from .stray_tensor import StrayTensor
from .unregistered_module import UnregisteredModule

# In the order of repair: the first may give a replica new copies of weights, which the others use.
PATCHES: tuple[type[Patch], ...] = (
    LostState,
    DtypeProbe,
    CapturedSubmodule,
    UnregisteredModule,
    StrayTensor,
)
