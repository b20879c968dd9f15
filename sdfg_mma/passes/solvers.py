"""np.linalg's factorizations, which DaCe gives to cuSOLVER."""

from typing import Any

import dace
from dace import nodes, subsets
from dace.libraries.lapack import Getrf, Potrf
from dace.libraries.linalg import Cholesky, Inv, Solve

from sdfg_mma.codegen.guards import guard_code, place_guards
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.edits import CopyEnd, add_copy_map, point
from sdfg_mma.product.tensor import Tensor

CUSOLVER = "cuSolverDn"
_COMPLAINTS = {Potrf: "the matrix is not positive definite", Getrf: "the matrix is singular"}
_ROW, _COLUMN = dace.symbol("mma_row"), dace.symbol("mma_column")


def solver_nodes(sdfg: dace.SDFG) -> list[tuple[nodes.LibraryNode, dace.SDFGState]]:
    """Those for which the user has chosen no other library."""
    found = ((node, state) for node, state in sdfg.all_nodes_recursive() if isinstance(node, Cholesky | Inv | Solve))
    return [(node, state) for node, state in found if node.implementation in (None, CUSOLVER)]


def choose_cusolver(sdfg: dace.SDFG) -> None:
    """DaCe's default would run on the host, whatever memory the operands lie in."""
    for given, state in solver_nodes(sdfg):
        node = _solve_for_identity(state, given) if isinstance(given, Inv) else given
        node.implementation = CUSOLVER
        if isinstance(node, Solve):
            _solve_for_two_columns(state, node)


def lower_solvers(sdfg: dace.SDFG) -> None:
    """DaCe ignores what cuSOLVER says of the matrix. NumPy raises, and so must the call."""
    for node, state in solver_nodes(sdfg):
        before = set(state.nodes())
        try:
            node.expand(state)
        except (ValueError, TypeError, IndexError) as error:
            raise MmaError(
                f"DaCe cannot give {node.label} to cuSOLVER ({error}): pass single matrices of one float type."
            ) from error
        (expansion,) = (one.sdfg for one in state.nodes() if one not in before and isinstance(one, nodes.NestedSDFG))
        for factorization, inner in list(expansion.all_nodes_recursive()):
            if complaint := _COMPLAINTS.get(type(factorization)):
                _guard(inner, factorization, f"{node.label}: {complaint}")
        place_guards(expansion)


def _solve_for_identity(state: dace.SDFGState, inverse: Inv) -> Solve:
    """DaCe's Inv does not build for cuSOLVER."""
    (read,), (written,) = state.in_edges_by_connector(inverse, "_ain"), state.out_edges_by_connector(inverse, "_aout")
    side, solve = read.data.subset.size()[-1], Solve(inverse.label)
    name, _ = state.sdfg.add_transient("identity", (side, side), _operand(state, read).dtype, find_new_name=True)
    access, element = state.add_access(name), dace.Memlet(data=name, subset=point((_ROW, _COLUMN)))
    _, entry, _ = state.add_mapped_tasklet(
        "identity",
        _ranges(side, side),
        {},
        f"__out = 1 if {_ROW} == {_COLUMN} else 0",
        {"__out": element},
        external_edges=True,
        output_nodes={name: access},
    )
    if scope := state.entry_node(inverse):
        state.add_nedge(scope, entry, dace.Memlet())
    state.add_edge(access, None, solve, "_bin", state.sdfg.make_array_memlet(name))
    state.add_edge(read.src, read.src_conn, solve, "_ain", read.data)
    state.add_edge(solve, "_bout", written.dst, written.dst_conn, written.data)
    state.remove_node(inverse)
    return solve


def _solve_for_two_columns(state: dace.SDFGState, node: Solve) -> None:
    """DaCe transposes the right-hand side, which it cannot do with a vector. So that is taken twice."""
    for edge in (*state.in_edges_by_connector(node, "_bin"), *state.out_edges_by_connector(node, "_bout")):
        if (vector := _operand(state, edge)).own_indices != ["row"]:
            return
        reads, rows = edge.dst is node, vector.extent("row")
        name, _ = state.sdfg.add_transient("columns", (rows, 2), vector.dtype, find_new_name=True)
        access, element = state.add_access(name), dace.Memlet(data=name, subset=point((_ROW, _COLUMN)))
        inner = CopyEnd(access, None, state.sdfg.make_array_memlet(name), element)
        far = (edge.src, edge.src_conn) if reads else (edge.dst, edge.dst_conn)
        outer = CopyEnd(*far, edge.data, vector.element({"row": _ROW}))
        state.remove_edge(edge)
        if reads:
            add_copy_map(state, _ranges(rows, 2), outer, inner)
            state.add_edge(access, None, node, "_bin", state.sdfg.make_array_memlet(name))
        else:
            state.add_edge(node, "_bout", access, None, state.sdfg.make_array_memlet(name))
            add_copy_map(state, _ranges(rows, 1), inner, outer)


def _guard(state: dace.SDFGState, factorization: nodes.LibraryNode, complaint: str) -> None:
    """The host has waited for the factorization anyway, since DaCe frees its workspace."""
    sdfg, (edge,) = state.sdfg, state.out_edges_by_connector(factorization, "_res")
    sdfg.add_transient("verdict", [1], dace.int32, edge.dst.desc(sdfg).storage)  # a solve overwrites DaCe's own
    sdfg.add_transient("verdict_on_host", [1], dace.int32, dace.StorageType.CPU_Heap)
    edge.dst.data = edge.data.data = "verdict"
    on_host = state.add_access("verdict_on_host")
    state.add_nedge(edge.dst, on_host, sdfg.make_array_memlet("verdict"))
    later = sdfg.add_state_after(state, "guard")
    guard = later.add_tasklet("guard", {"found": None}, {}, guard_code("found == 0", complaint), side_effects=True)
    later.add_edge(later.add_read(on_host.data), None, guard, "found", sdfg.make_array_memlet(on_host.data))


def _operand(state: dace.SDFGState, edge: Any) -> Tensor:
    names = iter(("row", "column"))
    indices = tuple(None if length == 1 else next(names, "batch") for length in edge.data.subset.size())
    return Tensor.of(edge.data.data, state.sdfg.arrays[edge.data.data], indices, edge.data.subset)


def _ranges(rows: Any, columns: Any) -> dict[str, subsets.Range]:
    return {index.name: subsets.Range([(0, count - 1, 1)]) for index, count in ((_ROW, rows), (_COLUMN, columns))}
