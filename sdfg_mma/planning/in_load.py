"""The tiling that runs a prologue on staged elements. With few rows, each of those is computed once or twice."""

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.loops import PIPELINED
from sdfg_mma.arch.swizzle import VECTOR_BYTES, WIDEST_SWIZZLE
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.graph.extents import provably_multiple, upper_bound
from sdfg_mma.planning.alignment import Aligned, alignment
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.product import Product
from sdfg_mma.product.prologue import Computed

FEW_ROWS = 64  # of the other operand
_SIDE, _WARPS, _STAGES = 32, 4, 4  # narrow tiles, so that there are blocks for every SM


def staged_source(operand: Matrix) -> Matrix:
    return next(iter(operand.whole_sources.values())) if isinstance(operand, Computed) else operand


def in_load_tiling(arch: GpuArch, product: Product) -> MmaTiling | None:
    """None unless one operand is computed from one matrix, and both can be staged as they lie."""
    computed = [operand for operand in (product.a, product.b) if isinstance(operand, Computed)]
    if len(computed) != 1 or len(computed[0].whole_sources) != 1 or product.strip_axes:
        return None
    sources, arithmetic = [staged_source(product.a), staged_source(product.b)], Arithmetic.of(product)
    instruction = next(one for one in arithmetic.instructions(arch, "full") if not one.is_asynchronous)
    is_native = instruction.tensor_cores and (instruction.input_type, instruction.b_type) == (
        arithmetic.a,
        arithmetic.b,
    )
    is_k_major = [source.layout.contiguous_axis for source in sources] == [1, 0]
    if not is_native or instruction.components > 1 or (instruction.needs_k_major and not is_k_major):
        return None
    if any(alignment(one) == Aligned.NEVER or one.dtype.bytes > instruction.input_type.bytes for one in sources):
        return None
    # The warps lie side by side along the computed operand, so that none repeats another's work.
    warps = (_SIDE // instruction.m, 1) if computed[0] is product.a else (1, _WARPS)
    tiling = MmaTiling(
        instruction=instruction,
        wave_tile=(_SIDE // warps[0] // instruction.m, _SIDE // warps[1] // instruction.n),
        warps=warps,
        k_depth=int(2 * WIDEST_SWIZZLE // instruction.input_type.bytes),
        stages=_STAGES if arch.shared_bytes > _STAGES * 2 * _SIDE * 2 * WIDEST_SWIZZLE else _STAGES - 1,
        main_loop=PIPELINED.name,
    )
    return tiling if tiling.fits(arch) else None


def in_load_conditions(product: Product) -> list[str] | None:
    """What a call's sizes must meet, in the words of a VariantChoice; None if they never do."""
    sizes = {"m": product.m, "n": product.n, "k": product.k}
    other = "n" if isinstance(product.a, Computed) else "m"
    bound = upper_bound(sizes[other])
    if sizes[other].is_number and sizes[other] > FEW_ROWS:
        return None
    conditions = [f"_{other} <= {FEW_ROWS}"] if bound is None or bound > FEW_ROWS else []
    for operand, names in ((product.a, "mk"), (product.b, "kn")):
        source = staged_source(operand)
        name, unit = names[source.layout.contiguous_axis], VECTOR_BYTES // source.dtype.bytes
        if sizes[name].is_number and sizes[name] % unit:
            return None
        conditions += [] if provably_multiple(sizes[name], unit) else [f"_{name} % {unit} == 0"]
    return conditions
