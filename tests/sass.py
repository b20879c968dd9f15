"""Reading loops off a kernel's SASS."""

import re


def loops_with(opcode, sass):
    """The instructions of each innermost loop that holds this opcode, the shortest loop first."""
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", sass)}
    jumps = ((re.search(r"\bBRA\b.*0x([0-9a-f]+)", text), address) for address, text in code.items())
    spans = [(int(jump[1], 16), end) for jump, end in jumps if jump and int(jump[1], 16) <= end]
    bodies = {span: [text for address, text in code.items() if span[0] <= address <= span[1]] for span in spans}
    spans = [span for span in spans if any(opcode in text for text in bodies[span])]
    innermost = [
        one for one in spans if not any(one != other and one[0] <= other[0] <= other[1] <= one[1] for other in spans)
    ]
    return sorted((bodies[span] for span in innermost), key=len)


def always_run(loop):
    """How many of a loop's instructions no forward branch within it can pass over."""
    passed, start = set(), int(loop[-1].rpartition("0x")[2], 16)
    for place, text in enumerate(loop):
        jump = re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)
        if jump and place < (target := (int(jump[1], 16) - start) // 16) < len(loop):
            passed.update(range(place + 1, target))
    return len(loop) - len(passed)
