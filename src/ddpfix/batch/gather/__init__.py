"""Turns the replicas' results and writes into the values that one device would have."""
