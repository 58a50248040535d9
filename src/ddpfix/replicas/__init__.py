"""Makes one of torch's replicas stand on its own, and finds out what its forward wrote."""
