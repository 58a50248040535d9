"""`sync_batch_norm=True`: batch norm with the statistics of the whole batch, on ranks and on replicas."""
