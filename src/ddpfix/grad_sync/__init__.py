"""Averages gradients between ranks. Knows no replica."""
