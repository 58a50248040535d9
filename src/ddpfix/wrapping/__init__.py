"""Wraps a model in place: its class becomes a subclass that hands its calls to a session."""

from .handler import Handler
from .routing import call_plain
from .stock import inside_wrappers, without_compiled_wrappers
from .subclass import handler_of, plain_class, unwrap, wrap

__all__ = [
    "Handler",
    "call_plain",
    "handler_of",
    "inside_wrappers",
    "plain_class",
    "unwrap",
    "without_compiled_wrappers",
    "wrap",
]
