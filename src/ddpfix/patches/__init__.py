"""One fault to a file, with its detection beside its repair."""

from . import captured_submodule, dtype_probe, lost_state, stray_tensor, unregistered_module
from .patch import Patch

# In the order of repair: the first may give a replica new copies of weights, which the others use.
PATCHES: tuple[Patch, ...] = (
    lost_state.PATCH,
    dtype_probe.PATCH,
    captured_submodule.PATCH,
    unregistered_module.PATCH,
    stray_tensor.PATCH,
)
