"""Accumulators multiply a stage, and hold the sums."""
