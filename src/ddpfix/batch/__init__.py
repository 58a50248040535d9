"""Splits a call between replicas, and gathers their results. Knows no process group."""
