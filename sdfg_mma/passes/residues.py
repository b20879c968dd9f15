"""Whether a product's graph gets the kernels of residues, and which factors those hold from pass to pass of a loop."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

import dace
from dace import nodes
from dace.sdfg.state import ControlFlowBlock

from sdfg_mma.expansions.host.check import Provenance
from sdfg_mma.graph.extents import Extent, symbols_of
from sdfg_mma.graph.invariance import outermost_loop_keeping
from sdfg_mma.nodes import ReleaseHolds
from sdfg_mma.passes.options import Options
from sdfg_mma.planning.arithmetic import Arithmetic
from sdfg_mma.planning.crossover import Crossover
from sdfg_mma.planning.dispatch import Dispatch
from sdfg_mma.planning.residues import ResiduePlan, plan_residues, why_no_residues
from sdfg_mma.product.flattening import Flattened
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
    product = dispatch.product
    if (method := options.method_for(Arithmetic.of(product).sums)) == "native":
        return ResidueChoice()
    if why := why_no_residues(options.arch, product):
        return ResidueChoice(remark=f"it takes no residues, since {why}" * (method == "int8"))
    crossover = (
        Crossover(0) if method == "int8" else Crossover.of(options.arch, product, options.precision, options.winners)
    )
    if not crossover.is_ever_reached(product):
        return ResidueChoice()
    if not (options.large or (gain := crossover.gain(product)).is_number):
        remark = f"{crossover}, a call builds kernels that multiply residues in int8"
        return ResidueChoice() if options.large is None else ResidueChoice(None, remark, gain)
    owners = {role: 2 * serial + side for side, role in enumerate("AB") if _hold(state, node, flat, role.lower())}
    plan = plan_residues(dispatch, crossover, options.workspace_limit, owners)
    return ResidueChoice(plan, plan.remark)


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
