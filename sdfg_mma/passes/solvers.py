"""np.linalg's factorizations, which DaCe gives to cuSOLVER."""

import dace
from dace import nodes
from dace.libraries.linalg import Cholesky, Inv, Solve

CUSOLVER = "cuSolverDn"


def solver_nodes(sdfg: dace.SDFG) -> list[nodes.LibraryNode]:
    return [node for node, _ in sdfg.all_nodes_recursive() if isinstance(node, Cholesky | Inv | Solve)]


def choose_cusolver(sdfg: dace.SDFG) -> None:
    """DaCe's default would run on the host, whatever memory the operands lie in."""
    for node in solver_nodes(sdfg):
        node.implementation = node.implementation or CUSOLVER
