"""The node that heads an expansion, written once from what was planned."""

from collections.abc import Sequence
from dataclasses import dataclass

from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.planning.dispatch import Dispatch


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a pass knows of a product beside its plan."""

    subject: str
    serial: int = 0
    fused: Sequence[str] = ()
    remarks: Sequence[str] = ()
    late_reads: Sequence[str] = ()


def product_check(dispatch: Dispatch, provenance: Provenance) -> ProductCheck:
    product, variants, requirements = dispatch.product, dispatch.variants, dispatch.requirements
    return ProductCheck(
        "check_sizes",
        **report_fields(provenance, variants.tilings, dispatch.remark),
        arch=dispatch.arch.to_json(),
        explanation=variants.explanation,
        types=product.type_names,
        layout=product.majors,
        extents=(product.m, product.n, product.k),
        count=product.count,
        has_lookups=bool(product.lookups),
        k_block_multiple=dispatch.fallback.k_block_multiple,
        workspace_bytes=dispatch.workspace_bytes,
        lefts=tuple(one.left for one in requirements),
        rights=tuple(one.right for one in requirements),
        complaints="\n".join(one.complaint for one in requirements),
    )


def report_fields(provenance: Provenance, tilings: Sequence[MmaTiling], remark: str = "") -> dict[str, object]:
    return {
        "subject": provenance.subject,
        "serial": provenance.serial,
        "fused": "\n".join(provenance.fused),
        "remark": "; ".join(filter(None, dict.fromkeys([*provenance.remarks, remark]))),
        "late_reads": " ".join(provenance.late_reads),
        "tiling_fields": "\n".join(tiling.to_json() for tiling in tilings),
    }
