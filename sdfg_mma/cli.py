"""The command `sdfg-mma`."""

import argparse
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from sdfg_mma.arch.gpus import KNOWN_ARCHS
from sdfg_mma.cache import Cache
from sdfg_mma.errors import MmaError
from sdfg_mma.graph_files import check_destination, load_graph, save_graph
from sdfg_mma.passes.optimize import MmaPass
from sdfg_mma.program_files import load_programs
from sdfg_mma.runtime.ahead import build_ahead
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
    _add_options(expand)

    cache = commands.add_parser("cache", help="fill, show or clear the build cache")
    cache.set_defaults(command=_show_cache)
    actions = cache.add_subparsers(metavar="ACTION")
    actions.add_parser("show", help="show its place, size and limit")
    actions.add_parser("clear", help="remove all builds; tuning results stay").set_defaults(command=_clear_cache)
    fill = actions.add_parser("fill", help="build programs ahead, with no GPU", argument_default=argparse.SUPPRESS)
    fill.set_defaults(command=_fill_cache)
    fill.add_argument("sources", nargs="+", metavar="PROGRAM", help="a saved graph, FILE.py:NAME or MODULE:NAME")
    fill.add_argument("--symbol", dest="symbols", action="append", type=_symbol, metavar="NAME=SIZE", help="fix a size")
    _add_options(fill)

    commands.add_parser("archs", help="list the known GPUs").set_defaults(command=_archs)
    commands.add_parser("doctor", help="show toolchain and GPUs, and what is missing").set_defaults(command=_doctor)
    return parser


def _add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", help="such as sm_80 or H100; by default the present GPU, else sm_90")
    parser.add_argument("--precision", choices=("full", "fast"), help="fast allows TF32 and native fp8")
    parser.add_argument("--no-fuse", dest="fuse", action="store_false", help="leave a product's neighbours outside it")
    parser.add_argument("--strict", action="store_true", help="fail if a product would miss the tensor cores")
    parser.add_argument("--block-size-hint", type=int, nargs=3, metavar=tuple("MNK"), help="the instruction's shape")
    parser.add_argument("--wave-tile-hint", type=int, nargs=2, metavar=tuple("MN"), help="instructions per wave")
    parser.add_argument("--k-block-multiple", type=int, metavar="N", help="pad the K-block loop to a multiple of N")


def _symbol(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"\s*(\w+)\s*=\s*(-?\d+)\s*", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not like M=4096")
    return found[1], int(found[2])


def _expand(source: Path, output: Path, arch: str | None = None, **options: object) -> int:
    expansion = MmaPass(arch, **options)
    check_destination(output)
    sdfg = load_graph(source)
    report = expansion.apply_pass(sdfg, {})
    save_graph(sdfg, output)
    print(report)
    return 0


def _fill_cache(
    sources: list[str], arch: str | None = None, symbols: Sequence[tuple[str, int]] = (), **options: object
) -> int:
    for source, programs in [(source, load_programs(source)) for source in sources]:
        kernels = [build_ahead(program, arch, symbols=dict(symbols), **options) for program in programs]
        print(f"{source}: {len(kernels[0])} kernel{'' if len(kernels[0]) == 1 else 's'}")
    return _show_cache()


def _show_cache() -> int:
    cache = Cache()
    sizes = [status.st_size for _, status in cache.entries()]
    print(f"{cache.folder.parent}: {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MiB of {cache.limit / 2**20:.1f} MiB")
    return 0


def _clear_cache() -> int:
    Cache().clear()
    return _show_cache()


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
