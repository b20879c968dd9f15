"""Names that are fine in Python and in a graph, but not in C++."""

import dace

from sdfg_mma.codegen.labels import called_names
from sdfg_mma.graph.uses import Uses

# The keywords that Python lacks, and the macros and built-in variables that every CUDA file has.
_RESERVED = frozenset(
    """alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t co_await co_return
    co_yield compl concept const const_cast consteval constexpr constinit decltype default delete do double dynamic_cast
    enum explicit export extern false float friend goto inline int long mutable namespace new noexcept not_eq nullptr
    operator or_eq private protected public register reinterpret_cast requires short signed sizeof static static_assert
    static_cast struct switch template this thread_local throw true typedef typeid typename union unsigned using virtual
    void volatile wchar_t xor xor_eq
    EOF INFINITY NAN NULL errno linux stderr stdin stdout unix blockDim blockIdx gridDim threadIdx warpSize
    dim3 int64_t size_t""".split()  # noqa: SIM905
)


def rename_reserved(sdfg: dace.SDFG, *, arguments_too: bool = True) -> dict[str, str]:
    """Returns the new names of the arguments and symbols that a call gives."""
    graphs = list(sdfg.all_sdfgs_recursive())
    used = {name for graph in graphs for name in (*graph.arrays, *graph.symbols)}
    used |= {name for node, _ in sdfg.all_nodes_recursive() for name in getattr(node, "params", ())}
    if not used & _RESERVED:
        return {}
    given = sdfg.free_symbols | {name for name, desc in sdfg.arrays.items() if not desc.transient}
    changed = sorted(used & _RESERVED if arguments_too else (used & _RESERVED) - given)
    names = {name: dace.utils.find_new_name(f"{name}_", used) for name in changed}
    rename_everywhere(sdfg, names)
    return {old: new for old, new in names.items() if old in given}


def rename_shadowing(sdfg: dace.SDFG) -> None:
    """A temporary such as that of `A.conj()` would hide the function that fills it."""
    for graph in sdfg.all_sdfgs_recursive():
        tasklets = (node for state in graph.states() for node in state.nodes() if isinstance(node, dace.nodes.Tasklet))
        for name in sorted({name for tasklet in tasklets for name in called_names(tasklet)} & graph.arrays.keys()):
            if Uses(graph).is_temporary(name):
                _rename_container(
                    graph, name, dace.utils.find_new_name(f"{name}_result", {*graph.arrays, *graph.symbols})
                )


def _rename_container(sdfg: dace.SDFG, old: str, new: str) -> None:
    """DaCe's own renaming would reach into the tasklets."""
    sdfg.arrays[new] = sdfg.arrays.pop(old)
    for state in sdfg.states():
        for user in (*state.data_nodes(), *(edge.data for edge in state.edges())):
            user.data = new if user.data == old else user.data


def rename_everywhere(sdfg: dace.SDFG, names: dict[str, str], dtype: dace.typeclass | None = None) -> None:
    """In nested graphs too. `dtype` is the new type of symbols."""
    for graph in list(sdfg.all_sdfgs_recursive()):
        types = {old: dtype or graph.symbols.get(old, dace.int32) for old in names}
        graph.replace_dict(names, {dace.symbol(old): dace.symbol(new, types[old]) for old, new in names.items()})
        graph.symbols.update({new: types[old] for old, new in names.items() if new in graph.symbols})
        graph.arg_names = [names.get(name, name) for name in graph.arg_names]
        if (node := graph.parent_nsdfg_node) is not None:
            node.symbol_mapping = {names.get(name, name): value for name, value in node.symbol_mapping.items()}
            for side in ("in_connectors", "out_connectors"):
                setattr(node, side, {names.get(name, name): kind for name, kind in getattr(node, side).items()})
            for edge in graph.parent.in_edges(node):
                edge.dst_conn = names.get(edge.dst_conn, edge.dst_conn)
            for edge in graph.parent.out_edges(node):
                edge.src_conn = names.get(edge.src_conn, edge.src_conn)
