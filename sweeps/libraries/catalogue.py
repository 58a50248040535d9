"""Every builder in these modules is a subject, and the module's name is its kind."""

from ..subject import Subject
from . import generative, hooks, layers, memory, tabular, taggers, text, vision


def subjects() -> list[Subject]:
    return [
        Subject(build.__name__, module.__name__.rpartition(".")[2], build)
        for module in (taggers, memory, layers, tabular, hooks, generative, text, vision)
        for build in module.BUILDERS
    ]
