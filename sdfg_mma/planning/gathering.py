"""How the threads of a gathering loop bring an operand to shared memory, and what that or packing costs."""

import enum
from typing import Any

from sdfg_mma.arch.instructions import K_AXES
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.planning.alignment import Aligned, alignment, gather_sizes
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product


class Fetch(enum.IntEnum):
    """Each value is about the instructions that an element takes."""

    ASYNC = 0  # cp.async, in vectors
    VECTORS = 3  # through registers, where it is converted or split
    ELEMENTS = 8  # likewise, one by one


def fetch_of(operand: Matrix, role: str, tiling: MmaTiling) -> Fetch:
    """In a call whose sizes are aligned."""
    instruction, along_k = tiling.instruction, operand.layout.contiguous_axis == K_AXES[role]
    if gather_sizes(operand) is None:
        return Fetch.ELEMENTS
    is_native = operand.dtype == tiling.operand_types["AB".index(role)] and instruction.components == 1
    if is_native and (along_k or not instruction.needs_k_major):
        return Fetch.ASYNC
    return Fetch.VECTORS if along_k else Fetch.ELEMENTS


def gathering_costs(product: Product, tiling: MmaTiling) -> dict[str, Any]:
    """For each element of A and of B: the instructions that fetch it, and the bytes that packing it would move."""
    fitted, fetches, moved = Arithmetic.of(product).fitted(tiling), [], []
    for role, planes, dtype in zip("AB", fitted.planes, fitted.operand_types, strict=True):
        operand = product.operand(role)
        lies_ready = alignment(operand) != Aligned.NEVER and operand.dtype == dtype
        fetches.append(int(fetch_of(operand, role, fitted)))
        moved.append(0 if lies_ready else int(operand.dtype.bytes + planes * dtype.bytes))
    return {"fetch_steps": (fetches[0], fetches[1]), "packing_bytes": (moved[0], moved[1])}
