"""A finding as a workflow command, which GitHub Actions shows beside the line of code."""

import os
from pathlib import Path

from ..reporting import Finding
from ..reporting.findings import printable
from ..reporting.locations import is_installed

_IN_MESSAGE = {ord("%"): "%25", ord("\r"): "%0D", ord("\n"): "%0A"}
_IN_PROPERTY = {**_IN_MESSAGE, ord(":"): "%3A", ord(","): "%2C"}


def annotation(finding: Finding, target: str, *, is_error: bool) -> str:
    path = _relative_path(finding.file)
    place = {"file": path, "line": str(finding.line)} if path else {}
    properties = {**place, "title": f"{finding.name} in {target}"}
    listed = ",".join(f"{key}={printable(text.translate(_IN_PROPERTY))}" for key, text in properties.items())
    return f"::{'error' if is_error else 'warning'} {listed}::{str(finding).translate(_IN_MESSAGE)}"


def _relative_path(file: str | None) -> str | None:
    """None for code that is in no repository. The message then has its place."""
    if file is None or is_installed(file) or not os.path.isfile(file):
        return None
    folder, name = os.path.split(file)
    try:  # the current folder's path has no links in it, and the target's may have
        return Path(os.path.relpath(os.path.realpath(folder)), name).as_posix()
    except ValueError:  # on another drive
        return None
