"""Short lists for messages."""

from collections.abc import Iterable

_MAX_LISTED = 4


def listed(items: Iterable[object]) -> str:
    words = [str(item) for item in items]
    if len(words) > _MAX_LISTED + 1:
        words[_MAX_LISTED:] = [f"{len(words) - _MAX_LISTED} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def counted(noun: str, numbers: Iterable[int]) -> str:
    """Such as "step 3" and "steps 3 and 5"."""
    ordered = sorted(set(numbers))
    return f"{noun}{'s' * (len(ordered) > 1)} {listed(ordered)}"


def ranks_phrase(ranks: Iterable[int]) -> str:
    return counted("rank", ranks)
