"""Epilogues decide what becomes of the sums. Each does one step, and hands them on to the next."""
