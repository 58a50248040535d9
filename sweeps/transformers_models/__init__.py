"""The architectures of transformers, at toy size."""
