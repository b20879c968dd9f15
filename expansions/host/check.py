"""The node that heads an expansion, written once from what was planned."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.graph.extents import Extent
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.planning.dispatch import Dispatch
from sdfg_mma.product.product import Requirement


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a pass knows of a product, or of a fused map, beside its plan."""

    subject: str
    serial: int = 0
    fused: Sequence[str] = ()
    remarks: Sequence[str] = ()
    late_reads: Sequence[str] = ()
    residue_gain: Extent = -1  # as a ProductCheck's
    residue_bytes: Extent = 0  # the most that its residues take


def product_check(dispatch: Dispatch, provenance: Provenance, number: int) -> ProductCheck:
    """Of related products, the first has the requirements and the workspace of all."""
    product, variants, requirements = (
        dispatch.product.members[number],
        dispatch.variants,
        [] if number else dispatch.requirements,
    )
    return ProductCheck(
        "check_sizes",
        **heading_fields(provenance, dispatch.arch, dispatch.remark),
        tiling_fields="\n".join(tiling.to_json() for tiling in variants.tilings),
        explanation=variants.explanation,
        types=product.type_names,
        layout=product.majors,
        extents=(product.m, product.n, product.k),
        count=product.count,
        has_lookups=bool(product.lookups),
        residue_gain=provenance.residue_gain,
        k_block_multiple=dispatch.fallback.k_block_multiple,
        workspace_bytes=0 if number else dispatch.workspace_bytes + provenance.residue_bytes,
        **requirement_fields(requirements),
    )


def requirement_fields(requirements: Sequence[Requirement]) -> dict[str, object]:
    return {
        "lefts": tuple(one.left for one in requirements),
        "rights": tuple(one.right for one in requirements),
        "complaints": "\n".join(one.complaint for one in requirements),
    }


def heading_fields(provenance: Provenance, arch: GpuArch, remark: str = "") -> dict[str, object]:
    return {
        "subject": provenance.subject,
        "serial": provenance.serial,
        "fused": "\n".join(provenance.fused),
        "remark": "; ".join(filter(None, dict.fromkeys([*provenance.remarks, remark]))),
        "late_reads": " ".join(provenance.late_reads),
        "arch": arch.to_json(),
    }
