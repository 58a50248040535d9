"""`ddpfix simulate` puts this folder on PYTHONPATH, so Python runs its `sitecustomize` at start-up."""
