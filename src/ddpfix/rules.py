"""Every kind of finding, the errors that each explains, and every name that `skip=` takes."""

from .batch import rules as batch_rules
from .batch_norm import rules as batch_norm_rules
from .diagnosis.forking import FORK_AFTER_EXAMPLE
from .epochs.evaluation import UNGATHERED_EVALUATION
from .grad_sync import rules as grad_sync_rules
from .integrations import INTEGRATIONS
from .known_errors import KNOWN_ERRORS
from .patches import PATCHES
from .reporting import Rule
from .reporting.report import DATA_PARALLEL, DDP
from .script import rules as script_rules
from .unsupported import LEFT_AS_IT_IS

RULES: tuple[Rule, ...] = (
    *(patch.rule for patch in PATCHES),
    *batch_rules.RULES,
    *grad_sync_rules.RULES,
    *batch_norm_rules.RULES,
    *script_rules.RULES,
    UNGATHERED_EVALUATION,
    *(rule for integration in INTEGRATIONS for rule in integration.rules),
    LEFT_AS_IT_IS,
    FORK_AFTER_EXAMPLE,
)
SKIPPABLE = (
    *(patch.rule.name for patch in PATCHES),
    *batch_rules.SAFEGUARDS,
    *grad_sync_rules.SAFEGUARDS,
    batch_norm_rules.SMALL_BATCH_NORM.name,
    UNGATHERED_EVALUATION.name,
    *(name for integration in INTEGRATIONS for name in integration.safeguards),
)
# The engine that a kind of finding arises under, where there is only one.
ENGINE_OF = {
    **{patch.rule.name: DATA_PARALLEL for patch in PATCHES if patch.is_for_replicas},
    **{rule.name: DATA_PARALLEL for rule in batch_rules.RULES},
    **{rule.name: DDP for rule in grad_sync_rules.RULES},
}


def explaining(text: str) -> list[Rule]:
    """The rules that can be the cause of an error, the likeliest first. `text` may be a whole traceback."""
    by_name = {rule.name: rule for rule in RULES}
    names = (name for error in KNOWN_ERRORS if error.matches(text) for name in error.rules)
    return [by_name[name] for name in dict.fromkeys(names)]
