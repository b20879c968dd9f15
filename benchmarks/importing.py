"""What `import sdfg_mma` adds to `import dace`, each time in a new process that finds its bytecode cached."""

import os
import statistics
import subprocess
import sys
import tempfile

BUDGET_SECONDS, RUNS = 0.3, 7
_TIMED = """
from time import perf_counter
start = perf_counter()
import dace
middle = perf_counter()
import sdfg_mma
print(middle - start, perf_counter() - middle)
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": cache, "PYTHONDONTWRITEBYTECODE": ""}
        _, *runs = (subprocess.check_output([sys.executable, "-c", _TIMED], env=environment) for _ in range(1 + RUNS))
    theirs, ours = (statistics.median(map(float, column)) for column in zip(*map(bytes.split, runs), strict=True))
    print(f"import dace {theirs:.2f} s, then import sdfg_mma {ours:.2f} s", "OVER BUDGET" * (ours >= BUDGET_SECONDS))


if __name__ == "__main__":
    main()
