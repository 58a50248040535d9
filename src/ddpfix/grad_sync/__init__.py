"""Averages gradients between ranks. Knows no replica and no engine.

Its state has three levels, and each has a file:

- `process_state.py`: one to a process. It has the hooks of a training step, in the order that they run.
- `group_state.py`: one to a process group. It keeps the ranks' collectives in one order.
- `model_state.py`: one to a prepared model. It holds the model's phase, parameters, buckets and monitors.

A step, in this package, is a backward pass that ends with an exchange of gradients.
"""
