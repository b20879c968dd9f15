"""How the time to fuse, and to optimize as a whole, grows with the number of products."""

import copy
import runpy
import tempfile
import time
from pathlib import Path

import dace

import sdfg_mma
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import Job, Phase

BUDGET = 12  # for ten times the products
STEPS = {
    "fusing": lambda sdfg: Job(sdfg, Options.parse("sm_90")).run(Phase.NORMALIZE, Phase.FUSE),
    "optimize": lambda sdfg: sdfg_mma.optimize(sdfg, "sm_90"),
}


def residual_layers(count: int, folder: Path) -> dace.SDFG:
    """DaCe reads a program from its file."""
    head = "def layers(h0: dace.float16[256, 256], W: dace.float16[256, 256], b: dace.float16[256]):"
    body = [f"    h{i + 1} = np.maximum(h{i} @ W.T + b, 0) + h{i}" for i in range(count)]
    lines = ["import dace", "import numpy as np", "@dace.program", head, *body, f"    return h{count}"]
    (file := folder / f"layers_{count}.py").write_text("\n".join(lines))
    return runpy.run_path(str(file))["layers"].to_sdfg()


def seconds(step: str, sdfg: dace.SDFG) -> float:
    own, started = copy.deepcopy(sdfg), time.process_time()
    STEPS[step](own)
    return time.process_time() - started


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        graphs = [residual_layers(count, Path(folder)) for count in (10, 100)]
    print(f"{'':9}{'10 products':>14}{'100 products':>14}{'ratio':>7}")
    for step in STEPS:
        few, many = (min(seconds(step, sdfg) for _ in range(3)) for sdfg in graphs)
        print(f"{step:9}{few:12.3f} s{many:12.3f} s{many / few:7.1f}", "OVER BUDGET" * (many > BUDGET * few))


if __name__ == "__main__":
    main()
