"""Branches, exits, traps, and the instructions that steer a whole warp or grid."""

import itertools

from ..fault import Fault
from ..gpu import WARP_SIZE
from ..lanes import first_of, lanes_where, members_of
from ..ptx.flow import branch_targets
from ..ptx.syntax import Symbol, split_operands
from ..races import PREVIOUS_GRID
from ..warp import Jumps, Wait, Warp
from .decoder import Decoder, Run, immediate, instruction, source
from .warpgroup import Warpgroups


@instruction("bra")
def branch(decoder: Decoder) -> Run:
    decoder.ignore("uni")
    (position,) = branch_targets(decoder.instruction)
    return lambda warp: [(position, warp.active)]


@instruction("brx.idx")
def branch_by_index(decoder: Decoder) -> Run:
    decoder.ignore("uni")
    positions, read = branch_targets(decoder.instruction), source(decoder.operands[0], "u32")

    def run(warp: Warp) -> Jumps:
        indices = read(warp)
        chosen = sorted({indices.item(lane) for lane in members_of(warp.active)})
        if chosen[-1] >= len(positions):
            raise Fault(f"index {chosen[-1]} is out of bounds for {len(positions)} branch targets")
        return [(positions[index], warp.active & lanes_where(indices == index)) for index in chosen]

    return run


@instruction("ret", "exit")
def end_thread(decoder: Decoder) -> Run:
    decoder.ignore("uni")
    return lambda warp: [(None, warp.active)]


@instruction("trap", "brkpt")
def trap(decoder: Decoder) -> Run:
    def run(warp: Warp) -> None:
        raise Fault("the kernel trapped, as it does if an index lies outside its axis or sizes disagree")

    return run


@instruction("call")
def call_system(decoder: Decoder) -> Run:
    """Calls to functions with a body were inlined, so these are the system's and the indirect ones."""
    decoder.ignore("uni")
    texts = split_operands(decoder.instruction.operand_text)
    callee = next(text for text in texts if text[0] != "(")
    if callee not in ("vprintf", "__assertfail"):
        raise Fault(f"the emulator cannot call {callee}, which is indirect or has no PTX")
    first_argument = decoder.instruction.scope[split_operands(texts[-1][1:-1])[0]]
    assert isinstance(first_argument, Symbol)

    def fail(warp: Warp) -> None:
        location = first_of(warp.active) * warp.launch.kernel.local_bytes + first_argument.address
        start = int.from_bytes(warp.local.read_at(location, 8, 8, None), "little")
        characters = (warp.launch.memory.read_at(address, 1, 1, None) for address in itertools.count(start))
        raise Fault(f"assertion failed: {b''.join(iter(characters.__next__, bytes(1))).decode(errors='replace')}")

    # Printing is dropped.
    return fail if callee == "__assertfail" else lambda warp: None


@instruction("nanosleep")
def sleep(decoder: Decoder) -> Run:
    decoder.type()
    return lambda warp: None


@instruction("griddepcontrol")
def depend_on_grid(decoder: Decoder) -> Run:
    if decoder.need("wait", "launch_dependents") == "wait":
        return lambda warp: warp.observer.learn(PREVIOUS_GRID, 1)
    return lambda warp: None


class RegisterPool:
    """The registers that a block's warps have given up, and the count of each warp that has changed its own."""

    def __init__(self) -> None:
        self.spare = 0
        self.counts: dict[int, int] = {}


@instruction("setmaxnreg")
def set_register_count(decoder: Decoder) -> Run:
    decoder.ignore("sync", "aligned", "u32")
    decoder.whole_warp()
    grows, count = decoder.need("inc", "dec") == "inc", immediate(decoder.operands[0])
    if count % 8 or not 24 <= count <= 256:
        raise Fault("setmaxnreg takes a multiple of 8 from 24 to 256")
    decoder.mode("setmaxnreg")

    def run(warp: Warp) -> Wait:
        at_launch = warp.launch.kernel.register_limit
        if at_launch is None:
            raise Fault("setmaxnreg has no effect in a kernel without launch bounds")
        pool = warp.block.state(RegisterPool)
        more = count - pool.counts.get(warp.index, at_launch)
        if more and (more > 0) != grows:
            raise Fault(
                f"the warp has {count - more} registers, so this would not {'raise' if grows else 'lower'} them"
            )
        group = warp.block.state(Warpgroups).join(warp, "setmaxnreg")
        turn = group.step(warp, decoder.instruction.operand_text)

        def take() -> None:
            pool.spare -= more
            pool.counts[warp.index] = count

        def reason() -> str:
            if not group.all_past(turn):
                return "the rest of its warpgroup does not execute this"
            return f"needs {more * WARP_SIZE} registers, and the block has {pool.spare * WARP_SIZE} to spare"

        return Wait(lambda: group.all_past(turn) and more <= pool.spare, reason, take)

    return run
