"""The command `sdfg-mma`."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from sdfg_mma.arch.gpus import KNOWN_ARCHS
from sdfg_mma.errors import MmaError
from sdfg_mma.graph_files import check_destination, load_graph, save_graph
from sdfg_mma.passes.optimize import MmaPass
from sdfg_mma.runtime.diagnosis import diagnose
from sdfg_mma.tables import as_table


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 1 for a refusal, after one line on standard error."""
    arguments = vars(_parser().parse_args(argv))
    try:
        return int(arguments.pop("command")(**arguments))
    except MmaError as refusal:
        print("sdfg-mma:", *str(refusal).split(), file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sdfg-mma", description="Tensor-core matrix products as DaCe graphs.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    expand = commands.add_parser("expand", help="expand a saved graph's products", argument_default=argparse.SUPPRESS)
    expand.set_defaults(command=_expand)
    expand.add_argument("source", type=Path, metavar="IN", help="an .sdfg or .sdfgz file")
    expand.add_argument("-o", "--output", type=Path, metavar="OUT", required=True, help="compressed if it is .sdfgz")
    expand.add_argument("--arch", help="such as sm_80 or H100; by default the present GPU, else sm_90")
    expand.add_argument("--precision", choices=("full", "fast"), help="fast allows TF32 and native fp8")
    expand.add_argument("--no-fuse", dest="fuse", action="store_false", help="leave a product's neighbours outside it")
    expand.add_argument("--strict", action="store_true", help="fail if a product would miss the tensor cores")
    expand.add_argument("--block-size-hint", type=int, nargs=3, metavar=tuple("MNK"), help="the instruction's shape")
    expand.add_argument("--wave-tile-hint", type=int, nargs=2, metavar=tuple("MN"), help="instructions per wave")
    expand.add_argument("--k-block-multiple", type=int, metavar="N", help="pad the K-block loop to a multiple of N")

    commands.add_parser("archs", help="list the known GPUs").set_defaults(command=_archs)
    commands.add_parser("doctor", help="show toolchain and GPUs, and what is missing").set_defaults(command=_doctor)
    return parser


def _expand(source: Path, output: Path, arch: str | None = None, **options: object) -> int:
    expansion = MmaPass(arch, **options)
    check_destination(output)
    sdfg = load_graph(source)
    report = expansion.apply_pass(sdfg, {})
    save_graph(sdfg, output)
    print(report)
    return 0


def _archs() -> int:
    rows = [("arch", "cards", "shared memory", "tensor-core inputs")]
    for arch in KNOWN_ARCHS:
        types = dict.fromkeys("TF32" if one.input_bits else one.input_type.to_string() for one in arch.instructions)
        rows.append((arch.name, ", ".join(arch.cards), f"{arch.shared_bytes // 1024} KiB", ", ".join(types)))
    print(as_table(rows))
    return 0


def _doctor() -> int:
    findings = diagnose()
    print(as_table([(one.subject, one.status, one.detail) for one in findings]))
    return any(one.stops_compiling for one in findings)
