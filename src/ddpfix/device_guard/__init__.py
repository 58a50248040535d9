"""Brings the operands of each operation to the device of the call."""
