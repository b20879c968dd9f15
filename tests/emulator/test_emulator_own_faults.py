"""Faults planted in the PTX of the package's own kernels are caught, by the emulator or by a wrong result."""

import functools
import re
from collections.abc import Callable

import dace
import numpy as np
import pytest

import sdfg_mma
from cases.configurations import CONFIGURATIONS, Operands
from sdfg_mma import Emulator, MmaError
from sdfg_mma.runtime.emulated_device import EmulatedDevice

Change = Callable[[str], str]
DIRECT, ADDING, PIPELINED, SPECIALIZED = "direct", "direct_one_warp", "pipelined", "specialized"
SPLIT, UNDER_TMA = "cluster_split", "tma_blackwell"
WRONG = "wrong result"
EARLY_READ = "race in shared memory|uninitialized read of shared"
NOTHING = "nanosleep.u32 0;"  # Unlike an empty statement, it can carry a guard.


def replace(pattern: str, replacement: str | Callable[[re.Match], str]) -> Change:
    def change(ptx: str) -> str:
        changed = re.sub(pattern, replacement, ptx)
        assert changed != ptx, f"the kernel no longer holds {pattern}"
        return changed

    return change


def drop(start: str) -> Change:
    """Removes every instruction that starts so."""
    return replace(rf"\b{start}[^;]*;", NOTHING)


def add_to_last_operand(start: str, amount: int) -> Change:
    changed = rf"{{ .reg .b32 changed; add.s32 changed, \2, {amount}; \1 changed; }}"
    return replace(rf"\b({start}[^;]*,)\s*([%\w]+);", changed)


def shift_address(start: str, amount: int) -> Change:
    """Moves the instruction's first address."""
    return replace(
        rf"\b({start}[^;[]*\[%\w+)(?:\+(-?\d+))?\]", lambda found: f"{found[1]}+{int(found[2] or 0) + amount}]"
    )


def swap_registers(start: str, vector: int) -> Change:
    """Swaps the first two registers of one of the instruction's vector operands."""
    return replace(rf"\b({start}(?:[^;{{]*{{){{{vector + 1}}})\s*(%\w+),\s*(%\w+)", r"\1\3, \2")


def in_half_a_warp(start: str) -> Change:
    choice = ".reg .b32 lane; .reg .pred low; mov.u32 lane, %laneid; setp.lt.u32 low, lane, 16;"
    return replace(rf"\b{start}[^;]*;", rf"{{ {choice} @low \g<0> }}")


def leave_in_flight(start: str, more: int) -> Change:
    return replace(rf"\b({start}\S*\s+)(\d+);", lambda found: f"{found[1]}{max(0, int(found[2]) + more)};")


def off_by_one(found: re.Match) -> str:
    return {"lt": "le", "le": "lt", "gt": "ge", "ge": "gt"}[found[0]]


# Each fault: the kernel, the change, and what must give it away.
FAULTS = {
    "sums start uninitialized": (DIRECT, drop(r"mov\.[fb]32\s+%\w+, 0f00000000"), WRONG),
    "bounds are off by one": (
        DIRECT,
        replace(r"(?<=setp\.)[lg][te](?=\.s32)", off_by_one),
        f"{WRONG}|out-of-bounds|race",
    ),
    "A's registers are swapped": (DIRECT, swap_registers(r"mma\.sync", 1), WRONG),
    "B's registers are swapped": (DIRECT, swap_registers(r"mma\.sync", 2), WRONG),
    "halves are taken for bfloat16": (DIRECT, replace(r"\.f32\.f16\.f16", ".f32.bf16.bf16"), WRONG),
    "loads overrun": (DIRECT, shift_address(r"ld\.global", 4096), "out-of-bounds read of global"),
    "stores are misaligned": (DIRECT, shift_address(r"st\.global", 2), "misaligned write of global"),
    "half a warp multiplies": (DIRECT, in_half_a_warp(r"mma\.sync"), "under divergence"),
    "all blocks add to one tile": (ADDING, replace(r"%ctaid\.x", "0"), "race in global memory"),
    "copies are not awaited": (PIPELINED, drop(r"cp\.async\.wait"), "race in shared memory.*cp.async"),
    "one copy too many is in flight": (
        PIPELINED,
        leave_in_flight(r"cp\.async\.wait", 1),
        "race in shared memory.*cp.async",
    ),
    "copies are not committed": (PIPELINED, drop(r"cp\.async\.commit"), "race in shared memory.*cp.async"),
    "the block never meets": (PIPELINED, drop(r"bar\.sync"), EARLY_READ),
    "the barrier counts two warps": (PIPELINED, replace(r"bar\.sync\s+0;", "bar.sync 0, 64;"), EARLY_READ),
    "copies are not clipped": (
        PIPELINED,
        replace(r"(cp\.async\.cg[^;]*, 16), %\w+;", r"\1;"),
        "out-of-bounds read of global",
    ),
    "copies are misaligned": (PIPELINED, shift_address(r"cp\.async\.cg", 8), "misaligned write of shared"),
    "the ring overruns": (PIPELINED, shift_address(r"cp\.async\.cg", 2**16), "out-of-bounds write of shared"),
    "B is not transposed": (PIPELINED, replace(r"(ldmatrix\S*)\.trans", r"\1"), WRONG),
    "matrices land in the wrong registers": (PIPELINED, swap_registers("ldmatrix", 0), WRONG),
    "the result is not staged": (PIPELINED, drop(r"(st\.shared|stmatrix)"), f"uninitialized read of shared|{WRONG}"),
    "mbarriers are not initialized": (SPECIALIZED, drop(r"mbarrier\.init"), "uninitialized read of shared"),
    "the cluster never meets": (SPECIALIZED, drop(r"barrier\.cluster"), EARLY_READ),
    "initialization is not published": (
        SPECIALIZED,
        drop(r"fence\.mbarrier_init"),
        "race in shared memory.*mbarrier.init",
    ),
    "the previous kernel is not awaited": (SPECIALIZED, drop(r"griddepcontrol\.wait"), "needs griddepcontrol.wait"),
    "multicasts reach the first block only": (
        SPECIALIZED,
        replace(r"(multicast::cluster[^;]*,)\s*%\w+;", r"\1 1;"),
        "deadlock",
    ),
    "mbarriers count one arrival more": (SPECIALIZED, add_to_last_operand(r"mbarrier\.init", 1), "deadlock"),
    "mbarriers are not awaited": (
        SPECIALIZED,
        replace(r"mbarrier\.try_wait\S*\s+([%\w]+),[^;]*;", r"mov.pred \1, 1;"),
        f"{EARLY_READ}|a missing wait|more arrivals",
    ),
    "the parity is flipped": (SPECIALIZED, add_to_last_operand(r"mbarrier\.try_wait", 1), f"{EARLY_READ}|deadlock"),
    "too many bytes are expected": (
        SPECIALIZED,
        add_to_last_operand(r"mbarrier\.arrive\.expect_tx", 16),
        "deadlock.*count is 16 bytes",
    ),
    "too few bytes are expected": (
        SPECIALIZED,
        add_to_last_operand(r"mbarrier\.arrive\.expect_tx", -16),
        "wrong transaction count",
    ),
    "stages are never released": (SPECIALIZED, drop(r"mbarrier\.arrive\S*\.shared::cluster"), "deadlock"),
    "stages are released at home only": (
        SPECIALIZED,
        replace(r"(mapa\.[^;]*,)\s*%\w+;", r"\1 %cluster_ctarank;"),
        "race in shared memory|a missing wait",
    ),
    "boxes are misaligned": (
        SPECIALIZED,
        shift_address(r"cp\.async\.bulk\.tensor\.\dd\.shared", 16),
        "misaligned shared address",
    ),
    "no wgmma fence": (SPECIALIZED, drop(r"wgmma\.fence"), "missing wgmma.fence"),
    "wgmma is not committed": (SPECIALIZED, drop(r"wgmma\.commit"), "race in shared memory.*wgmma"),
    "a stage is released in flight": (
        SPECIALIZED,
        leave_in_flight(r"wgmma\.wait_group", 1),
        "race in shared memory.*wgmma",
    ),
    "sums are read in flight": (
        SPECIALIZED,
        drop(r"wgmma\.wait_group\S*\s+0"),
        "in flight|race in shared memory.*wgmma",
    ),
    "B's major is wrong": (SPECIALIZED, replace(r"(wgmma\.mma_async[^;]*), 1;", r"\1, 0;"), f"{WRONG}|{EARLY_READ}"),
    "the producer keeps its registers": (SPECIALIZED, drop(r"setmaxnreg\.dec"), "deadlock.*to spare"),
    "no proxy fence": (SPECIALIZED, drop(r"fence\.proxy\.async"), "missing fence.proxy.async"),
    "the warpgroup never meets": (SPECIALIZED, drop(r"bar\.sync\s[^;]*,"), EARLY_READ),
    "stores are not awaited": (
        SPECIALIZED,
        drop(r"cp\.async\.bulk\.wait"),
        "race in shared memory.*bulk store|may have exited",
    ),
    "sums are sent home": (SPLIT, replace(r"(mapa\.u64[^;]*,)\s*%\w+;", r"\1 %cluster_ctarank;"), EARLY_READ),
    "sums are sent beyond the cluster": (SPLIT, add_to_last_operand(r"mapa\.u64", 1), "out-of-bounds.*rank 2"),
    "the inbox is read at once": (SPLIT, replace(r"barrier\.cluster\.arrive\.aligned; [^;]*;", NOTHING), EARLY_READ),
    "the cluster's barrier orders no memory": (
        SPLIT,
        replace(r"barrier\.cluster\.arrive\.aligned", "barrier.cluster.arrive.relaxed.aligned"),
        "race in shared memory",
    ),
    "ldmatrix does not await TMA": (
        UNDER_TMA,
        replace(r"mbarrier\.try_wait\S*\s+([%\w]+),[^;]*;", r"mov.pred \1, 1;"),
        f"{EARLY_READ}|a missing wait|more arrivals",
    ),
    "one warp releases a stage for all": (
        UNDER_TMA,
        replace(r"(mbarrier\.init[^;]*,)\s*%\w+;", r"\1 1;"),
        "race in shared memory|a missing wait",
    ),
}
HARMLESS = {
    **{f"nothing in {name}": (name, str) for name in (DIRECT, ADDING, PIPELINED, SPECIALIZED, SPLIT, UNDER_TMA)},
    "every copy is awaited at once": (PIPELINED, leave_in_flight(r"cp\.async\.wait", -9)),
    "every wgmma is awaited at once": (SPECIALIZED, leave_in_flight(r"wgmma\.wait_group", -9)),
}


@functools.cache
def expanded(name: str) -> dace.SDFG:
    return CONFIGURATIONS[name].expand()


def outcome(name: str, change: Change, monkeypatch) -> str:
    """Runs a product that is ragged each way and wraps the ring, with the PTX of its kernel changed."""
    monkeypatch.setattr(EmulatedDevice, "image", lambda _, build, code: change(build.ptx(code)).encode())
    configuration, tiling = CONFIGURATIONS[name], CONFIGURATIONS[name].tiling
    rows, columns = tiling.cluster_shape
    sizes = rows + 9, max(columns - 8, 5), tiling.k_depth * (tiling.stages + 1) + 5
    operands = Operands(configuration, sizes, np.random.default_rng(0))
    run = sdfg_mma.compile(expanded(name), device=Emulator(sm_count=2))  # so a persistent block takes several tiles
    try:
        run(**operands.arguments)
        operands.check()
    except MmaError as error:
        assert re.match(r"Kernel \w+.*block \(\d+, 0, 0\), warp \d+, at `\w", str(error), re.S), error
        return str(error)
    except AssertionError:
        return WRONG
    return "exact"


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault, monkeypatch):
    name, change, symptom = FAULTS[fault]
    assert re.search(symptom, outcome(name, change, monkeypatch), re.S)


@pytest.mark.parametrize("change", HARMLESS)
def test_a_harmless_change_raises_no_alarm(change, monkeypatch):
    assert outcome(*HARMLESS[change], monkeypatch) == "exact"
