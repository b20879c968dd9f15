"""Regression tests for graphs. The pytest fixture `graph_snapshot` is in the plugin `sdfg_mma_pytest`."""

from sdfg_mma.testing.comparison import assert_same_graph

__all__ = ["assert_same_graph"]
