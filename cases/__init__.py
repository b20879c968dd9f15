"""Kernels, programs and their oracles, which both the tests and the benchmarks run."""
