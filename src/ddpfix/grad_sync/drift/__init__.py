"""Notices that the ranks have parted, whatever the cause, and then finds the cause.

- `detector.py`: compares one digest every few steps. Only when those differ does it look at single tensors.
- `digest_queue.py`: the digests on their way from the GPU to the other ranks.
- `causes.py`: where in a step the weights parted.
- `held_tensors.py`, `dependency_trace.py`: buffers and plain attributes, and whether training uses them.
- `optimizers.py`: which optimizers step, and what they train outside the model.
- `initialisation.py`: repairs the one cause that can be repaired, a layer that initialises itself.
- `without_exchange.py`: the same comparison for a model that trains with no exchange at all.
- `rules.py`: the findings.
"""
