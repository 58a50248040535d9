"""General helpers. They import only `torch_private` from the rest of the package."""
