"""The pass that fuses a graph, and expands its products and maps."""

import copy
from typing import Any

import dace
from dace import properties
from dace.transformation import pass_pipeline, transformation

from sdfg_mma.arch.gpus import ArchLike
from sdfg_mma.errors import MmaError
from sdfg_mma.graph.collector import collector_paused
from sdfg_mma.passes.account import Account
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase
from sdfg_mma.passes.report import Report


def optimize(sdfg: dace.SDFG, arch: ArchLike = None, **options: Any) -> Report:
    """In place: fuses, moves the graph to the GPU if need be, and expands its products. A refusal changes nothing."""
    if not isinstance(sdfg, dace.SDFG):
        raise MmaError(f"optimize changes an SDFG in place, not a {type(sdfg).__name__}: pass program.to_sdfg().")
    return MmaPass(arch, **options).apply_pass(sdfg, {})


@properties.make_properties
@transformation.explicit_cf_compatible
class MmaPass(pass_pipeline.Pass):
    """`optimize` as a DaCe pass. Its result is the report."""

    CATEGORY = "Optimization Preparation"

    def __init__(self, arch: ArchLike = None, **options: Any) -> None:
        super().__init__()
        self._options = Options.parse(arch, **options)

    def modifies(self) -> pass_pipeline.Modifies:
        return pass_pipeline.Modifies.Everything

    def should_reapply(self, modified: pass_pipeline.Modifies) -> bool:
        return False

    @collector_paused()
    def apply_pass(self, sdfg: dace.SDFG, pipeline_results: dict[str, Any]) -> Report:
        """A copy goes first, as far as anything may refuse, so that a refusal leaves the graph as it was."""
        rehearsal = Job(copy.deepcopy(sdfg), self._options).run(Phase.NORMALIZE, Phase.DECIDE)
        if not rehearsal.decisions:  # then the graph stays as it is, and the account must be of that
            return Report(rehearsal.run(Phase.REPORT, Phase.REPORT).report, Account(sdfg, {}))
        return Job(sdfg, self._options).run(Phase.NORMALIZE, Phase.REPORT).report
