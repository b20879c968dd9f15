"""The one list of passes. `compile`, `optimize` and the transformations each run a stretch of it."""

import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import dace
from dace import nodes

from sdfg_mma.codegen.guards import place_guards
from sdfg_mma.codegen.labels import make_labels_identifiers, make_library_labels_identifiers
from sdfg_mma.errors import UnsupportedProduct
from sdfg_mma.fusion.batches import Batching
from sdfg_mma.fusion.fuse import Notes, PlainSum, fuse, replace_reductions
from sdfg_mma.fusion.target import Target
from sdfg_mma.passes.constants import substitute_constants
from sdfg_mma.passes.copies import repair_copies
from sdfg_mma.passes.decisions import Decision, decide_all
from sdfg_mma.passes.divisions import pin_divisions
from sdfg_mma.passes.grids import fit_grids
from sdfg_mma.passes.leftovers import check_leftovers
from sdfg_mma.passes.lifetimes import share_temporaries
from sdfg_mma.passes.lost_subscripts import restore_subscripts
from sdfg_mma.passes.names import rename_reserved, rename_shadowing
from sdfg_mma.passes.numpy_rules import follow_numpy
from sdfg_mma.passes.offload import communicates_on_host, move_arguments_to_gpu, needs_offload, offload
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.ranges import run_maps_forwards
from sdfg_mma.passes.repairs import repair_views
from sdfg_mma.passes.replacing import ExpansionContext
from sdfg_mma.passes.report import Report
from sdfg_mma.passes.residues import takes_residues
from sdfg_mma.passes.solvers import choose_cusolver, lower_solvers
from sdfg_mma.passes.streams import borrow_temporaries, drop_host_waits
from sdfg_mma.product.chain import Chain


class Phase(enum.IntEnum):
    NORMALIZE = enum.auto()
    FUSE = enum.auto()
    OFFLOAD = enum.auto()
    DECIDE = enum.auto()  # the last that may refuse a product
    EXPAND = enum.auto()
    REPAIR = enum.auto()  # what DaCe's code generator would get wrong
    REPORT = enum.auto()
    HOST = enum.auto()  # on what is left once the kernels have been cut out


@dataclass
class Job:
    """One graph on its way through the passes."""

    sdfg: dace.SDFG
    options: Options
    for_call: bool = False  # as in `compile`: the arguments lie on the GPU too, and no product may be left to DaCe
    notes: Notes = field(default_factory=dict)
    plain_sums: list[PlainSum] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    refusals: dict[nodes.Node, str] = field(default_factory=dict)
    report: Report = field(default_factory=lambda: Report([]))

    def run(self, first: Phase, last: Phase) -> "Job":
        for one in PASSES:
            if first <= one.phase <= last and (self.for_call or not one.only_for_call):
                one.apply(self)
        return self


class Pass(NamedTuple):
    phase: Phase
    apply: Callable[[Job], object]
    only_for_call: bool = False


def expand_for_call(sdfg: dace.SDFG, options: Options) -> Report:
    return Job(sdfg, options, for_call=True).run(Phase.NORMALIZE, Phase.REPORT).report


def _fuse(job: Job) -> None:
    options, obstacle = job.options, ""
    if options.prescribes_tiling:
        obstacle = "its tiling was prescribed"
    elif communicates_on_host(job.sdfg):
        obstacle = "it stays on the host"

    def batching(chain: Chain) -> Batching:
        if not obstacle:
            return Batching.preferring_one_kernel(chain, options.arch, options.precision)
        return Batching(chain, False, f"the chain is not one kernel, since {obstacle}" if chain.links[1:] else "")

    if options.fuse:
        job.notes, job.plain_sums = fuse(
            job.sdfg,
            batching,
            None if obstacle else Target(options.arch, options, functools.partial(takes_residues, options)),
            everything_moves=needs_offload(job.sdfg),
            reassociates=options.reassociate,
        )
    else:
        job.notes, job.plain_sums = replace_reductions(job.sdfg, everything_moves=needs_offload(job.sdfg))


def _offload(job: Job) -> None:
    must_move = needs_offload(job.sdfg)
    if job.for_call:
        move_arguments_to_gpu(job.sdfg)
    if must_move:
        offload(job.sdfg, job.options)


def _decide(job: Job) -> None:
    for name, reason in job.plain_sums if job.options.strict else ():
        raise UnsupportedProduct(
            f"The {name} stays a plain kernel, since {reason}: write it with `@`, or drop `strict`."
        )
    job.decisions, job.refusals = decide_all(job.sdfg, job.options)


def _expand(job: Job) -> None:
    context = ExpansionContext(job.sdfg, job.notes)
    for decision in job.decisions:
        decision.apply(context)
    job.sdfg.reset_cfg_list()


def _report(job: Job) -> None:
    job.report = Report.of(job.sdfg, job.refusals, job.options.arch, job.notes, job.plain_sums)


PASSES = (
    Pass(Phase.NORMALIZE, lambda job: restore_subscripts(job.sdfg)),
    Pass(Phase.NORMALIZE, lambda job: make_labels_identifiers(job.sdfg)),
    Pass(Phase.NORMALIZE, lambda job: rename_reserved(job.sdfg, arguments_too=False)),
    Pass(Phase.NORMALIZE, lambda job: rename_shadowing(job.sdfg)),
    Pass(Phase.NORMALIZE, lambda job: pin_divisions(job.sdfg)),
    Pass(Phase.NORMALIZE, lambda job: substitute_constants(job.sdfg)),
    Pass(Phase.NORMALIZE, lambda job: run_maps_forwards(job.sdfg)),
    Pass(Phase.NORMALIZE, lambda job: repair_views(job.sdfg)),
    Pass(Phase.FUSE, _fuse),
    Pass(Phase.OFFLOAD, lambda job: choose_cusolver(job.sdfg), only_for_call=True),
    Pass(Phase.OFFLOAD, _offload),
    Pass(Phase.DECIDE, _decide),
    Pass(Phase.EXPAND, _expand),
    Pass(Phase.REPAIR, lambda job: repair_copies(job.sdfg)),
    Pass(Phase.REPAIR, lambda job: follow_numpy(job.sdfg)),
    Pass(Phase.REPAIR, lambda job: place_guards(job.sdfg)),
    Pass(Phase.REPAIR, lambda job: share_temporaries(job.sdfg), only_for_call=True),
    Pass(Phase.REPORT, _report),
    Pass(Phase.REPORT, lambda job: make_library_labels_identifiers(job.sdfg, only_with="<")),
    Pass(Phase.REPORT, lambda job: check_leftovers(job.refusals), only_for_call=True),
    Pass(Phase.REPORT, lambda job: lower_solvers(job.sdfg), only_for_call=True),
    Pass(Phase.REPORT, lambda job: make_library_labels_identifiers(job.sdfg), only_for_call=True),
    Pass(Phase.HOST, lambda job: fit_grids(job.sdfg), only_for_call=True),
    Pass(Phase.HOST, lambda job: borrow_temporaries(job.sdfg), only_for_call=True),
    Pass(Phase.HOST, lambda job: drop_host_waits(job.sdfg), only_for_call=True),
)
