"""Telling from the emulator's counters which path a call took."""

import re

_SIGNS = {
    "warp_specialized": ("cp.async.bulk.tensor", "wgmma.mma_async|mma.sync"),
    "pipelined": ("bar.sync", "ld.shared|ldmatrix", "mma.sync|fma|mad|mul"),
    "direct": ("ld.global", "mma.sync|fma|mad|mul"),
    "vector": ("shfl.sync.bfly",),
    "symmetric": ("shfl.sync.bfly",),
}


def executed(run, prefix):
    return sum(count for opcode, count in run.counters.instructions.items() if re.match(prefix, opcode))


def our_kernels(run):
    """What the last call launched for its products, in order: "pack", "split_k_reduce", "chain", or a main loop."""
    found = (
        re.search(rf"_(pack|split_k_reduce|chain|{'|'.join(_SIGNS)})(_\d+x\d+)?_\d+$", name)
        for name in run.counters.kernels
    )
    return [match[1] for match in found if match]


def loop_that_ran(run):
    """The one main loop of the last call, whose instructions must have run. In a user's kernel it is the direct one."""
    (loop,) = set(our_kernels(run)) - {"pack", "split_k_reduce"} or {"direct"}
    assert all(executed(run, sign) for sign in _SIGNS[loop])
    assert executed(run, "mma.sync|wgmma.mma_async") or not all(entry.tensor_cores for entry in run.report)
    return loop


def launched(run):
    """All that the last call launched, which must be ours and take no atomics: also "map" and "reduction"."""
    kinds = [re.fullmatch(r"mma_([a-z_]+)(_\d+x\d+)?_\d+", name) for name in run.counters.kernels]
    assert all(kinds) and not executed(run, "atom|red")
    return [kind[1] for kind in kinds]


def reasons(run):
    return "; ".join(launch.reason for launch in run.report.launches)
