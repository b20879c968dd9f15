"""Whether a product's graph gets the kernels of residues, and which factors those hold from pass to pass of a loop."""

import dataclasses
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import dace
import sympy
from dace import nodes
from dace.sdfg.state import ControlFlowBlock

from sdfg_mma.expansions.host.check import Provenance
from sdfg_mma.graph.extents import Extent, at_least, exact, symbols_of
from sdfg_mma.graph.invariance import outermost_loop_keeping
from sdfg_mma.nodes import ReleaseHolds
from sdfg_mma.passes.options import Options
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.crossover import Crossover
from sdfg_mma.planning.dispatch import Dispatch
from sdfg_mma.planning.residues import ResiduePlan, plan_residues, why_no_residues, why_none_alone
from sdfg_mma.product.flattening import Flattened, flatten
from sdfg_mma.product.matrix import Matrix
from sdfg_mma.product.overlap import clash_in
from sdfg_mma.product.product import Product
from sdfg_mma.product.reading import edges_by_role


@dataclass(frozen=True)
class ResidueChoice:
    plan: ResiduePlan | None = None
    remark: str = ""
    deferred_gain: Extent = -1  # of a call that should get another graph

    def noted_in(self, provenance: Provenance) -> Provenance:
        return dataclasses.replace(
            provenance,
            remarks=[*provenance.remarks, self.remark],
            residue_gain=self.deferred_gain,
            residue_bytes=self.plan.workspace_bytes if self.plan else 0,
        )


def choose_residues(
    state: dace.SDFGState, node: nodes.Node, flat: Flattened, dispatch: Dispatch, options: Options, serial: int
) -> ResidueChoice:
    """Under "auto", `compile` adds them for symbolic sizes once a call needs them: they are slow to compile."""
    product, why = dispatch.product, why_no_residues(options.arch, dispatch.product)
    prospects = [found for member in unfolded(flat).product.members if (found := _prospect(options, member))]
    if options.large is False and (gains := [gain for _, gain in prospects if not gain.is_number]):
        remark = f"{prospects[0].crossover}, a call builds kernels that multiply residues in int8"
        return ResidueChoice(None, remark, functools.reduce(at_least, gains))
    if why or not takes_residues(options, product):
        is_asked = options.method_for(Arithmetic.of(product).sums) == "int8"
        return ResidueChoice(remark=f"it takes no residues, since {why}" * is_asked)
    owners = {role: 2 * serial + side for side, role in enumerate("AB") if _hold(state, node, flat, role.lower())}
    plan = plan_residues(dispatch, prospects[0].crossover, options.workspace_limit, owners)
    return ResidueChoice(plan, plan.remark)


def takes_residues(options: Options, product: Product) -> bool:
    """If nothing is fused into it that only the native kernels serve."""
    prospect = _prospect(options, product)
    return prospect is not None and bool(options.large or prospect.gain.is_number)


def unfolded(flat: Flattened) -> Flattened:
    """Residues are taken of matrices, so a tensor contraction first copies its factors."""
    if not flat.product.has_folded_factor:
        return flat
    return flatten(flat.contraction, in_kernel=False, may_overlap=clash_in(flat.contraction) is not None, unfolds=True)


class _Prospect(NamedTuple):
    crossover: Crossover
    gain: sympy.Expr  # in the pass of a loop that has the largest factors


def _prospect(options: Options, product: Product) -> _Prospect | None:
    """None if no call could gain by residues."""
    method = options.method_for(Arithmetic.of(product).sums)
    if method == "native" or why_none_alone(options.arch, product):
        return None
    crossover = (
        Crossover(0) if method == "int8" else Crossover.of(options.arch, product, options.precision, options.winners)
    )
    largest = dataclasses.replace(product, a=_at_largest(product.a), b=_at_largest(product.b))
    if not (crossover.is_ever_reached(product) and crossover.is_ever_reached(largest)):
        return None
    return _Prospect(crossover, crossover.gain(largest))


def _at_largest(matrix: Matrix) -> Matrix:
    """A side that a loop may set is not known when a call starts, so the container's stands for it."""
    known = symbols_of(matrix.desc.shape).keys()
    rows, columns = (
        n if symbols_of([n]).keys() <= known else exact(matrix.desc.shape[axis])
        for n, axis in zip(matrix.shape, matrix.axes, strict=True)
    )
    return dataclasses.replace(matrix, shape=(rows, columns))


def _hold(state: dace.SDFGState, node: nodes.Node, flat: Flattened, role: str) -> bool:
    """If a loop does not change this factor, encloses that loop in the blocks that let it hold the residues."""
    edge, tensor = edges_by_role(state, node)[role], flat.contraction.tensors[role]
    if (loop := outermost_loop_keeping(state, edge, symbols_of(tensor.sizes))) is None:
        return False
    region = loop.parent_graph
    if not _is_release(region.predecessors(loop)):
        _add_release(region.add_state_before(loop, "before_holding", is_start_block=region.start_block is loop))
    if not _is_release(region.successors(loop)):
        _add_release(region.add_state_after(loop, "after_holding"))
    return True


def _add_release(state: dace.SDFGState) -> None:
    state.nosync = True
    state.add_node(ReleaseHolds("release_holds"))


def _is_release(neighbours: Iterable[ControlFlowBlock]) -> bool:
    """Whether they are a single state that releases."""
    return [any(isinstance(node, ReleaseHolds) for node in block.nodes()) for block in neighbours] == [True]
