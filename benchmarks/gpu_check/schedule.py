"""The order of the GPU check's jobs: the most valuable first, so that a run that is cut off has those."""

from collections.abc import Collection
from dataclasses import dataclass

from benchmarks.gpu_check import correctness, guests, has_torch_for_gpus, recording, sweep
from benchmarks.gpu_check.targets import VARIANTS
from benchmarks.gpu_check.worker import COMPARISONS, RECORDED, SWEPT

_ONLY_ON_A_GPU = (*correctness.ONLY_ON_A_GPU, *guests.GROUPS)
PARTS = ("correctness", "recording", "timing", "sanitizer", "sweep")
NAMES = (*correctness.ANYWHERE, *_ONLY_ON_A_GPU, *VARIANTS, *COMPARISONS, *sweep.NAMES, "all")
_FIRST_CHECKED = (
    "mm",
    "specialized",
    "pipelined",
    "direct",
    "ping_pong",
    "float32",
    "float64",
    "layer",
    "cluster_split",
    "groups_by_offsets",
    "device_arrays",
)
_HEADLINES = ("bf16_RR", "f32_RR", "f64_RR", "fused_layer")
_SANITIZERS = ("memcheck", "racecheck", "synccheck")
_SANITIZED = (
    *("direct", "pipelined", "specialized", "specialized_cluster_2x2", "ping_pong_in_parts", "float32"),
    *("cluster_split_by_warps", "tma_float64", "groups_by_offsets"),
    *("vector_along_k", "tiles_through_temporary", "several", "picked", "trmm_float16", "symv_float32"),
)


@dataclass(frozen=True)
class Job:
    """What one process does."""

    part: str
    name: str
    tool: str = ""  # of compute-sanitizer


@dataclass(frozen=True)
class Stage:
    """`builds` are those that its jobs need. They are made while the stage before it runs."""

    jobs: list[Job]
    builds: list[Job]
    is_timed: bool = False  # then its jobs take turns on the card


def stages(parts: Collection[str], only: Collection[str] | None, device: str) -> list[Stage]:
    def jobs(part: str, names: Collection[str], tools: Collection[str] = ("",)) -> list[Job]:
        wanted = [name for name in names if part in parts and (not only or name in only) and _can_run(name, device)]
        return [Job(part, name, tool) for name in wanted for tool in tools]

    def timed(names: Collection[str]) -> Stage:
        return Stage(own := jobs("timing", names), [Job("build", job.name) for job in own], is_timed=True)

    checked = [*(_ONLY_ON_A_GPU if device == "gpu" else ()), *correctness.ANYWHERE]
    first = [name for name in _FIRST_CHECKED if name in checked]
    alone = [name for name in checked if name == guests.ALONE]
    recorded, swept = jobs("recording", ["all"]), jobs("sweep", sweep.NAMES)
    to_record = [Job("build", f"{RECORDED}{name}") for name in recording.recorded_names(device) if recorded]
    to_sweep = [Job("build", f"{SWEPT}{number}") for number in range(len(sweep.tilings(device)) if swept else 0)]
    every = [
        Stage(jobs("correctness", first), []),
        timed(_HEADLINES),
        Stage(recorded + jobs("correctness", [name for name in checked if name not in first + alone]), to_record),
        Stage(jobs("correctness", alone), []),
        timed([name for name in (*VARIANTS, *COMPARISONS) if name not in _HEADLINES]),
        Stage(jobs("sanitizer", _SANITIZED, _SANITIZERS if device == "gpu" else ("",)), []),
        Stage(swept, to_sweep, is_timed=True),
    ]
    return [stage for stage in every if stage.jobs]


def _can_run(name: str, device: str) -> bool:
    if device == "gpu" and name == "fp8_RC" and not has_torch_for_gpus():
        print("fp8_RC is not timed: cuBLAS's fp8 product is reached through torch, which sees no GPU")
        return False
    if name in guests.GROUPS and name.startswith("torch") and not has_torch_for_gpus():
        print(f"{name} is not checked: torch sees no GPU")
        return False
    return device != "gpu" or correctness.runs_on_present_gpu(name)
