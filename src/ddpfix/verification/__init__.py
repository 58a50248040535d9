"""Train on one device, under stock torch and under ddpfix, and compare.

`launching` starts a new process, in which `supervisor` orders the runs, `processes` watches over them,
`training` does one of them and `comparing` compares it with the reference. `scripts/` does the like for a
whole script.
"""

from .launching import verify
from .verdict import Verdict

__all__ = ["Verdict", "verify"]
