"""The ways to run a model on several devices."""
