"""Adding single blocks to a state, for authors of transformations.

Matrices and fragments are given as memlets or their text, such as "A[i:i+16, k:k+16]". Fragments may also be a bare
name, and a container of that name is created for the tiling's wave tile if there is none. Blocks added to one state
are chained in the order of the calls. The state must lie in a nested SDFG under a GPU_ThreadBlock map, or else
`inside` must list the map entries of this state that are to enclose the block, outermost first.
"""

from typing import Any, TypeAlias

import dace

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.errors import MmaError
from sdfg_mma.expansions.builder.placing import Scopes, place
from sdfg_mma.graph.extents import provably_equal
from sdfg_mma.nodes import FragmentAdd, FragmentFill, FragmentLoad, FragmentMma, FragmentStore
from sdfg_mma.nodes.fragments import REGISTERS
from sdfg_mma.product.matrix import Matrix

Operand: TypeAlias = dace.Memlet | str


def create_fragment_fill(
    state: dace.SDFGState, tiling: MmaTiling, *, fragments: Operand, value: Any = 0, inside: Scopes = ()
) -> FragmentFill:
    """Sets accumulators to a value."""
    node = FragmentFill("fill_Y", instruction=tiling.instruction, operand="Y", value=value)
    return place(state, node, inside, _result=_fragments(state, tiling, "Y", fragments))


def create_fragment_load(
    state: dace.SDFGState, tiling: MmaTiling, *, operand: str, source: Operand, fragments: Operand, inside: Scopes = ()
) -> FragmentLoad:
    """Loads fragments of operand "A", "B" or "Y". A source that may be smaller than they are is padded with zeros."""
    matrix = _memlet(state, source)
    registers = _fragments(state, tiling, operand, fragments)
    clips = _clips(state, tiling, operand, matrix, registers)
    node = FragmentLoad(f"load_{operand}", instruction=tiling.instruction, operand=operand, **clips)
    return place(state, node, inside, _matrix=matrix, _fragments=registers)


def create_fragment_mma(
    state: dace.SDFGState,
    tiling: MmaTiling,
    *,
    a: Operand,
    b: Operand,
    accumulators: Operand,
    k_block: Any = None,
    inside: Scopes = (),
) -> FragmentMma:
    """accumulators += a @ b. `k_block` names the variable of the enclosing K loop, which marks it as the reduction."""
    node = FragmentMma("mma", instruction=tiling.instruction, operand="Y", k_block=k_block)
    left, right, sums = _memlet(state, a), _memlet(state, b), _fragments(state, tiling, "Y", accumulators)
    return place(state, node, inside, _a=left, _b=right, _accumulators=sums, _result=sums)


def create_eltwise_add_block(
    state: dace.SDFGState,
    tiling: MmaTiling,
    *,
    left: Operand,
    right: Operand,
    result: Operand | None = None,
    inside: Scopes = (),
) -> FragmentAdd:
    """result = left + right on accumulator fragments; by default the result replaces `left`."""
    node = FragmentAdd("add_Y", instruction=tiling.instruction, operand="Y")
    operands = {"_left": _memlet(state, left), "_right": _memlet(state, right)}
    return place(state, node, inside, _result=_fragments(state, tiling, "Y", result or left), **operands)


def create_fragment_store(
    state: dace.SDFGState, tiling: MmaTiling, *, fragments: Operand, destination: Operand, inside: Scopes = ()
) -> FragmentStore:
    """Stores accumulators. The store is masked if the destination may be smaller than they are."""
    matrix, registers = _memlet(state, destination), _memlet(state, fragments)
    clips = _clips(state, tiling, "Y", matrix, registers)
    node = FragmentStore("store_Y", instruction=tiling.instruction, operand="Y", **clips)
    return place(state, node, inside, _fragments=registers, _matrix=matrix)


def _memlet(state: dace.SDFGState, operand: Operand) -> dace.Memlet:
    memlet = dace.Memlet(operand) if isinstance(operand, str) else operand
    if memlet.data not in state.sdfg.arrays:
        raise MmaError(
            f"{state.sdfg.name} has no container {memlet.data!r}: add it, or the block that writes it, first."
        )
    return memlet if memlet.subset is not None else dace.Memlet.from_array(memlet.data, state.sdfg.arrays[memlet.data])


def _fragments(state: dace.SDFGState, tiling: MmaTiling, role: str, operand: Operand) -> dace.Memlet:
    if isinstance(operand, str) and operand.isidentifier() and operand not in state.sdfg.arrays:
        shape = *tiling.fragment_grid(role), tiling.instruction.layout(role).values
        state.sdfg.add_transient(operand, shape, tiling.instruction.element_type(role), REGISTERS)
    return _memlet(state, operand)


def _clips(
    state: dace.SDFGState, tiling: MmaTiling, role: str, matrix: dace.Memlet, fragments: dace.Memlet
) -> dict[str, bool]:
    sizes = fragments.subset.size()
    if len(sizes) < 3:
        raise MmaError(f"{fragments} does not have the shape (down, across, values): pass fragments of {role}.")
    full = tiling.instruction.layout(role).repeated(int(sizes[-3]), int(sizes[-2])).shape
    rows, columns = (not provably_equal(*pair) for pair in zip(Matrix.of(state.sdfg, matrix).shape, full, strict=True))
    return {"clip_rows": rows, "clip_columns": columns}
