"""What ddpfix tells the user. Of the rest of the package, it imports only `torch_private`."""

from .findings import Finding, Rule
from .locations import Location, calling_line
from .report import Layout, Report
from .reporter import Reporter

__all__ = ["Finding", "Layout", "Location", "Report", "Reporter", "Rule", "calling_line"]
