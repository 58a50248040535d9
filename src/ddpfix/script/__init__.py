"""What a training script calls, beside `prepare`."""
