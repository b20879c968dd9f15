"""Loading an operand's fragments, from memory or through its prologue."""

from collections.abc import Mapping, Sequence

from sdfg_mma.expansions.builder.device import DeviceBuilder
from sdfg_mma.expansions.tasklets.fragments import run_steps
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes.fragments import Fragments
from sdfg_mma.planning.alignment import vector_sources
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.prologue import Computed


def load_operand(
    g: DeviceBuilder,
    planes: Sequence[Fragments],
    window: Matrix,
    components: int = 1,
    *,
    in_vectors: bool = False,
    held: Mapping[int, Fragments] | None = None,
) -> None:
    """Each plane gets one bfloat16 term of one component of the values, or a single one gets them whole.

    `held` has those operands of a prologue that are in registers already, by their values.
    """
    if isinstance(window, Computed):
        values = _computed(g, planes[0], window, in_vectors, dict(held or {}))
        return prepare_planes(g, values, planes, components, window.shape if any(window.clips) else ())
    for fragments, (term, component) in zip(planes, _parts(len(planes), components), strict=True):
        g.load(fragments, window, in_vectors=in_vectors, plane=term, component=component)


def prepare_planes(
    g: DeviceBuilder, values: Fragments, planes: Sequence[Fragments], components: int, extents: tuple[Extent, ...]
) -> None:
    """The same from values in registers. Those beyond the extents, if any are given, become zeros."""
    for fragments, (term, component) in zip(planes, _parts(len(planes), components), strict=True):
        g.prepare(values, fragments, extents, plane=term, component=component)


def _parts(planes: int, components: int) -> list[tuple[int | None, int | None]]:
    terms = planes // components
    return [(n % terms if terms > 1 else None, n // terms if components > 1 else None) for n in range(planes)]


def _computed(
    g: DeviceBuilder, like: Fragments, window: Computed, in_vectors: bool, held: dict[int, Fragments]
) -> Fragments:
    program, result = window.prologue.program, window.prologue.result
    wide = vector_sources(window) if in_vectors else []
    for value, operand in program.loads:
        if isinstance(operand, Matrix) and value not in held:
            held[value] = g.fragments_like("source", like, operand.dtype)
            own = operand.window(window.corner, like.shape, window.clips)
            g.load(held[value], own, in_vectors=operand in wide, as_stored=True)
    if result in held:
        return held[result]
    values = g.fragments_like("computed", like, window.dtype)
    run_steps(g, "prologue", program, held, {result: values}, window.corner, window.extents)
    return values
