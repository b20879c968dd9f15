"""The emulator's public face."""

import hashlib
import numbers
import struct
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from sdfg_mma.cache import private_copy
from sdfg_mma.errors import MmaError

from . import native
from .counters import Counters
from .fault import Fault
from .gpu import GPUS, Gpu
from .host.device import Device
from .host.relink import SharedLibrary
from .host.runtime import ENTRIES
from .host.stand_in import STAND_INS
from .ptx.program import Program

# A warp that runs more instructions than max_work allows it is taken to be in an endless loop.
_WORK_PER_STEP = 128
_MIN_STEPS = 2**18


class Emulator:
    """A pretended GPU.

    :param sm_count: its multiprocessors. The default is small, so that persistent grids wrap at test sizes.
    :param max_work: the most multiply-adds that one call may ask for.
    :param seed: chooses the order in which blocks and warps run.
    """

    def __init__(self, sm_count: int = 4, max_work: int = 2**31, seed: int = 0) -> None:
        self.sm_count = _integer("sm_count", sm_count, 1, 1024)
        self.max_work = _integer("max_work", max_work, 1)
        self.seed = _integer("seed", seed, 0)

    def __repr__(self) -> str:
        return f"Emulator(sm_count={self.sm_count}, max_work={self.max_work}, seed={self.seed})"

    def load(self, library: Path, ptx: str, compute_capability: int, cache: Path) -> Path:
        """Returns a copy of a CUDA shared library whose CUDA calls, in this process, go to the emulator.

        :param ptx: the output of `cuobjdump -all -ptx library`.
        :param cache: a directory in which the emulator's own C code is kept once it is built.
        """
        if compute_capability not in GPUS:
            raise MmaError(f"The emulator has no compute capability {compute_capability!r}. Use one of {list(GPUS)}.")
        try:
            return _relinked(Path(library), ptx, GPUS[compute_capability], self.sm_count, Path(cache).resolve())
        except (Fault, OSError, struct.error) as error:
            raise MmaError(f"The emulator cannot load {library}: {error}.") from None

    @contextmanager
    def call(self, arrays: Iterable[np.ndarray], work: int = 0) -> Iterator[Counters]:
        """Within the block, the memory that `arrays` span is device memory, and loaded libraries may launch kernels.

        The first fault is raised as MmaError when the block exits.

        :param work: the multiply-adds that the block will ask for.
        """
        if work > self.max_work:
            raise MmaError(
                f"This call takes {work:,} multiply-adds, and the emulator's limit is {self.max_work:,}. "
                f"Use smaller sizes or a GPU, or raise the limit with Emulator(max_work={work})."
            )
        arrays = list(arrays)
        for array in arrays:
            if not isinstance(array, np.ndarray):
                raise MmaError(f"The emulator's memory is NumPy arrays, not {type(array).__name__}. Pass those.")
        max_steps = max(self.max_work // _WORK_PER_STEP, _MIN_STEPS)
        device = Device(STAND_INS.context, arrays, self.sm_count, max_steps, self.seed)
        with STAND_INS.attached(device):
            yield device.counters


def _integer(name: str, value: int, low: int, high: float = float("inf")) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        limits = f"at least {low}" if high == float("inf") else f"from {low} to {high}"
        raise MmaError(f"Emulator({name}={value!r}): {name} must be an integer, {limits}.")
    return int(value)


def _relinked(path: Path, ptx: str, gpu: Gpu, sm_count: int, cache: Path) -> Path:
    library = SharedLibrary(path.read_bytes())
    if not library.uses_runtime:
        if ".entry" in ptx:
            raise Fault("it does not link libcudart dynamically; build it with -cudart shared")
        return path
    if missing := sorted(library.imports.keys() - ENTRIES.keys()):
        raise Fault(f"it calls {', '.join(missing)}, which the emulator lacks")
    native.load(cache)
    STAND_INS.load(library.stand_in_name(gpu.compute_capability), gpu, cache)
    # Host code keeps what it has learnt about the device in static variables, so each device gets its own copy.
    digest = hashlib.sha256(library.image + f"{gpu.compute_capability} {sm_count} {ptx}".encode()).hexdigest()[:16]
    tag = int(digest, 16)
    if tag not in STAND_INS.context.programs:
        STAND_INS.context.programs[tag] = Program(ptx, gpu)
    library.relink(gpu.compute_capability, tag)
    return private_copy(path.name, bytes(library.image))
