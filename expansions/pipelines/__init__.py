"""Pipelines bring any list of operands to the accumulator, one K block at a time."""
