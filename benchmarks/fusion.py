"""How the time to fuse, and to optimize as a whole, grows with the number of products, or of elementwise steps."""

import copy
import runpy
import tempfile
import time
from pathlib import Path

import dace

import sdfg_mma
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase

BUDGET = 12  # for ten times the program
# What comes first, the line that is repeated, and how often in the short program.
PROGRAMS = {
    "layers": ([], "np.maximum({h} @ W.T + b, 0) + {h}", 10),
    "elementwise steps": ([], "{h} + b", 100),
    "elementwise steps after a product": (["{h} @ W"], "{h} + b", 100),
}
STEPS = {
    "fusing": lambda sdfg: Job(sdfg, Options.parse("sm_90")).run(Phase.NORMALIZE, Phase.FUSE),
    "optimize": lambda sdfg: sdfg_mma.optimize(sdfg, "sm_90"),
}


def parsed(body: list[str], folder: Path) -> dace.SDFG:
    """DaCe reads a program from its file."""
    head = "def layers(h0: dace.float16[256, 256], W: dace.float16[256, 256], b: dace.float16[256]):"
    lines = [f"    h{i + 1} = {line.format(h=f'h{i}')}" for i, line in enumerate(body)]
    text = ["import dace", "import numpy as np", "@dace.program", head, *lines, f"    return h{len(body)}"]
    (file := folder / f"layers_{len(list(folder.iterdir()))}.py").write_text("\n".join(text))
    return runpy.run_path(str(file), run_name="__main__")["layers"].to_sdfg()


def seconds(step: str, sdfg: dace.SDFG) -> float:
    own, started = copy.deepcopy(sdfg), time.process_time()
    STEPS[step](own)
    return time.process_time() - started


def main() -> None:
    print(f"{'':45}{'short':>10}{'10 times':>10}{'ratio':>7}")
    for name, (first, line, count) in PROGRAMS.items():
        with tempfile.TemporaryDirectory() as folder:
            graphs = [parsed([*first, *[line] * length], Path(folder)) for length in (count, 10 * count)]
        for step in STEPS:
            few, many = (min(seconds(step, sdfg) for _ in range(3)) for sdfg in graphs)
            row = f"{f'{step}, {count} {name}':45}{few:8.3f} s{many:8.3f} s{many / few:7.1f}"
            print(row, "OVER BUDGET" * (many > BUDGET * few))


if __name__ == "__main__":
    main()
