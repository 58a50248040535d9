"""Amounts of memory, as people write them. Nothing here imports torch."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([KMGT])(i?))?B?", re.IGNORECASE)


def bytes_in(size: int | str) -> int:
    """A number of bytes, or text such as "8GB" (powers of 1,000) or "512MiB" (powers of 1,024)."""
    problem = f'memory must be a positive number of bytes, or a size such as "8GB", but got {size!r}.'
    if isinstance(size, bool) or not isinstance(size, int | str):
        raise TypeError(problem)
    if (match := _SIZE.fullmatch(str(size).strip())) is None:
        raise ValueError(problem)
    number, prefix, is_binary = match.groups()
    count = int(float(number) * (1024 if is_binary else 1000) ** " KMGT".index((prefix or " ").upper()))
    if count < 1:
        raise ValueError(problem)
    return count
