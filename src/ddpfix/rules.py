"""Every kind of finding, and every name that `skip=` takes."""

from .batch import rules as batch_rules
from .grad_sync import rules as grad_sync_rules
from .integrations.transformers import TRAINER_SCALES_LOSS
from .patches import PATCHES
from .reporting import Rule
from .unsupported import LEFT_AS_IT_IS

RULES: tuple[Rule, ...] = (
    *(patch.rule for patch in PATCHES),
    *batch_rules.RULES,
    *grad_sync_rules.RULES,
    TRAINER_SCALES_LOSS,
    LEFT_AS_IT_IS,
)
SKIPPABLE = (
    *(patch.rule.name for patch in PATCHES),
    *batch_rules.SAFEGUARDS,
    *grad_sync_rules.SAFEGUARDS,
    TRAINER_SCALES_LOSS.name,
)
