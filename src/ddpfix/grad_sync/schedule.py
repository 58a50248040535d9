"""The steps on which the checks that cost time run: monitors, graph searches and pruning of buckets."""

FIRST_STEPS = 8
_LONGEST_GAP = 1024


def is_check_step(step: int) -> bool:
    """Each of the first steps, then ever more rarely. Steps count from 1."""
    return step <= FIRST_STEPS or step & (step - 1) == 0 or step % _LONGEST_GAP == 0
