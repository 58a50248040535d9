"""Every kind of finding, and every name that `skip=` takes."""

from .engines import distributed, parallel
from .engines.loss_scale import TRAINER_SCALES_LOSS
from .obstacles import LEFT_AS_IT_IS
from .patches import PATCHES
from .reporting import Rule

RULES: tuple[Rule, ...] = (
    *(patch.rule for patch in PATCHES),
    *parallel.RULES,
    *distributed.RULES,
    TRAINER_SCALES_LOSS,
    LEFT_AS_IT_IS,
)
SKIPPABLE = (
    *(patch.rule.name for patch in PATCHES),
    *parallel.SAFEGUARDS,
    *distributed.SAFEGUARDS,
    TRAINER_SCALES_LOSS.name,
)
