"""`simulate` and `verify` put this folder on PYTHONPATH, so Python runs its `sitecustomize` at start-up."""
