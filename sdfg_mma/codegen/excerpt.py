"""Which of DaCe's runtime a kernel includes. The choice changes how long a build takes, and nothing else."""

import re
from typing import Any

from dace import nodes

from sdfg_mma.codegen.environments import MmaDevice

_IN_EXCERPT = {"DACE_ALIGN", "Max", "Min", "bitwise_and", "bitwise_xor", "int_ceil", "int_floor", "max", "min"}
_KEYWORDS = {"asm", "double", "for", "if", "int", "int64_t", "uint16_t", "volatile"}  # that look like calls


def runtime_header(kernel: Any, code: str) -> str:
    """DaCe's whole runtime only where our excerpt, which builds three times faster, may not do."""
    tasklets = (node for node, _ in kernel.all_nodes_recursive() if isinstance(node, nodes.Tasklet))
    only_blocks = all(MmaDevice.full_class_path() in tasklet.environments for tasklet in tasklets)
    statements = re.sub(r'"[^"\n]*"|//.*', "", code)
    calls = set(re.findall(r"(?<![\w:])((?!sdfg_mma::|__)[A-Za-z_][\w:]*) *\(", statements))
    calls -= set(re.findall(r"DACE_DFI void (\w+)", statements))
    has_other_types = re.search(r"dace::(?!b?float\d|complex\d|uint\b)", statements)
    return (
        "sdfg_mma/dace_excerpt.cuh"
        if only_blocks and calls <= _IN_EXCERPT | _KEYWORDS and not has_other_types
        else "dace/dace.h"
    )
