"""Checks a split: runs the call whole and in chunks on copies of the model, and compares."""
