"""What became of each product of a graph, and what else a call does."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dace
import sympy
from dace import nodes

from sdfg_mma.arch.gpus import GpuArch
from sdfg_mma.arch.instructions import MmaInstruction
from sdfg_mma.arch.tiling import MmaTiling
from sdfg_mma.fusion.fuse import PlainSum
from sdfg_mma.graph.scopes import in_program_order
from sdfg_mma.nodes import ProductCheck
from sdfg_mma.nodes.headings import heading_of
from sdfg_mma.passes.account import Account, Launch, Notes, Temporary, Wait
from sdfg_mma.product.reading import is_product
from sdfg_mma.tables import Rows, as_html_listing, as_html_table, as_table

_EMPTY = "No matrix products."


@dataclass(frozen=True, kw_only=True)
class ReportEntry:
    """One product. `tiling` is the first of its `variants`; `reason` says why it is left alone, or what is special."""

    name: str
    extents: tuple[Any, ...] = ()  # M, N and K
    count: Any = 1  # of products in the batch
    tiling: MmaTiling | None = None
    variants: tuple[MmaTiling, ...] = ()  # among which each call picks
    explanation: str = field(default="", repr=False)  # the cost model's tables
    workspace_bytes: Any = 0
    fused: tuple[str, ...] = ()
    reason: str = ""

    @classmethod
    def of(cls, check: ProductCheck, wanted: GpuArch) -> "ReportEntry":
        arch = GpuArch.from_json(check.arch)
        earlier = f"it was already expanded for {arch}" if arch != wanted else ""
        reason = "; ".join(filter(None, [earlier, check.remark]))
        sizes = {"extents": tuple(check.extents), "count": check.count, "workspace_bytes": check.workspace_bytes}
        choice = {"tiling": check.tilings[0], "variants": check.tilings, "explanation": check.explanation}
        return cls(name=check.subject, reason=reason, fused=tuple(check.fused.splitlines()), **choice, **sizes)

    @property
    def expanded(self) -> bool:
        return self.tiling is not None

    @property
    def tensor_cores(self) -> bool:
        return self.instruction is not None and self.instruction.tensor_cores

    @property
    def instruction(self) -> MmaInstruction | None:
        return self.tiling.instruction if self.tiling else None


class Report(Sequence[ReportEntry]):
    """One entry per product, and an account of the whole program. Prints as tables."""

    def __init__(self, entries: Sequence[ReportEntry], account: Account | None = None) -> None:
        self._entries = tuple(entries)
        self.launches: tuple[Launch, ...] = tuple(account.launches) if account else ()
        self.temporaries: tuple[Temporary, ...] = tuple(account.temporaries) if account else ()
        self.waits: tuple[Wait, ...] = tuple(account.waits) if account else ()

    @classmethod
    def of(
        cls,
        sdfg: dace.SDFG,
        refusals: Mapping[nodes.Node, str],
        arch: GpuArch,
        notes: Notes,
        plain_sums: Sequence[PlainSum],
    ) -> "Report":
        entries = []
        for _, node in in_program_order(sdfg):
            if isinstance(heading := heading_of(node), ProductCheck):
                entries.append(ReportEntry.of(heading, arch))
            elif is_product(node):
                entries.append(ReportEntry(name=node.label, reason=refusals[node]))
        entries += [ReportEntry(name=name, reason=f"it stays a plain kernel, since {why}") for name, why in plain_sums]
        return cls(entries, Account(sdfg, notes))

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __len__(self) -> int:
        return len(self._entries)

    def __repr__(self) -> str:
        return "\n\n".join([as_table(self._rows()) if self else _EMPTY, *map(as_table, self._account_tables())])

    def _repr_html_(self) -> str:
        account = "".join(map(as_html_table, self._account_tables()))
        if not self:
            return f"<p>{_EMPTY}</p>{account}"
        explained = zip(self, (rows := self._rows())[1:], strict=True)
        choices = dict.fromkeys((*row[:2], entry.explanation) for entry, row in explained if entry.explanation)
        listings = (as_html_listing(f"Why this tiling: {name}, {extents}", text) for name, extents, text in choices)
        return as_html_table(rows) + "".join(listings) + account

    def _account_tables(self) -> list[Rows]:
        """None of launches where the products' table has them all."""
        launches = [("launch", "kind", "repeated over", "fused", "remark")]
        for number, one in enumerate(self.launches, 1):
            details = ("", "") if one.kind == "product" else (counted(one.fused), one.reason)
            launches.append((f"{number}. {one.name}", one.kind, ", ".join(one.loops), *details))
        temporaries = [("temporary", "bytes", "shared buffer")]
        temporaries += [
            (one.name, str(one.bytes), "" if one.slot is None else str(one.slot)) for one in self.temporaries
        ]
        waits = [("the host waits", "repeated over", "since")]
        waits += [(f"after launch {one.after}", ", ".join(one.loops), one.reason) for one in self.waits]
        has_others = any(one.kind != "product" or one.loops for one in self.launches)
        return [rows for rows in (launches * has_others, temporaries, waits) if rows[1:]]

    def _rows(self) -> Rows:
        rows = [("product", "M x N x K", "instruction", "tiling", "workspace", "fused", "remark")]
        for entry in self:
            extents, instruction = " x ".join(map(str, entry.extents)), str(entry.instruction or "not expanded")
            extents += f", {entry.count} times" if entry.count != 1 else ""
            needed = sympy.sympify(entry.workspace_bytes)
            workspace = "" if needed == 0 else f"{needed} bytes" if needed.is_number else "on demand"
            tiling = str(entry.tiling or "") + (f", or {len(entry.variants) - 1} more" if entry.variants[1:] else "")
            rows.append((entry.name, extents, instruction, tiling, workspace, counted(entry.fused), entry.reason))
        return rows


def counted(names: Sequence[str]) -> str:
    return ", ".join(name + (f" ({count} times)" if count > 1 else "") for name, count in Counter(names).items())
