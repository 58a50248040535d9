"""The subjects of this sweep, by kind."""

import functools

from ..subject import Subject
from . import classification, detection, graphs, segmentation


def subjects() -> list[Subject]:
    built = [
        Subject(build.__name__, module.__name__.rpartition(".")[2], build)
        for module in (detection, segmentation, graphs)
        for build in module.BUILDERS
    ]
    named = [
        Subject(name, "timm", functools.partial(classification.build, name)) for name in classification.MODELS
    ]
    return built + named
