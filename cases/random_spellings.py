"""Statements for the random programs: products in their other spellings, and near misses that are none.

A and C are 8 x 8 in float64, B in float32, and x is a vector of 8.
"""

from hypothesis import strategies as st


def _one_of(draw, *choices):
    return draw(st.sampled_from(choices))


@st.composite
def element_nests(draw):
    """A nest that reads its own result is kept short, since its values grow fast."""
    target, other = draw(st.permutations("AC"))
    left, right = (_one_of(draw, other, other, "B", "B", target) for _ in range(2))
    side = 3 if target in (left, right) else _one_of(draw, 8, 7)
    order = _one_of(draw, "ijk", "ijk", *map("".join, draw(st.lists(st.permutations("ijk"), min_size=2, max_size=2))))
    ranges = [
        _one_of(draw, *[f"range({side})"] * 3, f"range({side - 1}, -1, -1)", f"range(1, {side}, 2)") for _ in order
    ]
    if draw(st.booleans()):
        inner = draw(st.integers(1, 2))
        bound = order[draw(st.integers(0, inner - 1))]
        ranges[inner] = "range({})".format(
            _one_of(draw, bound, f"{bound} + 1", f"{bound}, {side}", f"{bound} + 1, {side}")
        )
    elif target not in (left, right) and order[0] != "k" and draw(st.booleans()):
        ranges[0] = f"dace.map[0:{side}]"
    first = f"{left}[{_one_of(draw, 'i, k', 'k, i', 'i, k', f'i, {side - 1} - k', 'i, j')}]"
    second = f"{right}[{_one_of(draw, 'k, j', 'j, k', 'k, j', 'k, i')}]"
    term = _one_of(
        draw, "{} * {}", "2 * {} * {}", "{} * x[k] * {}", "abs({}) * {}", "abs({} * {})", "{0} * {1} - {1} * x[i]"
    )
    term, result = term.format(first, second), f"{target}[{_one_of(draw, 'i, j', 'i, j', 'j, i')}]"
    loops = [
        f"{'    ' * depth}for {name} in {own}:" for depth, (name, own) in enumerate(zip(order, ranges, strict=True))
    ]
    if order[2] == "k" and draw(st.booleans()):
        start, end = _one_of(draw, ("0.0", "="), ("0.0", "-="), (result, "="), ("x[j]", "+="))
        body = [f"total = {start}", loops[2].strip(), f"    total += {term}", f"{result} {end} total"]
        return [*loops[:2], *(f"        {line}" for line in body)]
    update = _one_of(draw, "{0} += {1}", "{0} += {1}", "{0} -= {1}", "{0} = {1} + {0}", "{0} = {1} - {0}", "{0} = {1}")
    before, after = (
        [f"        {result} {change}"] * (order[2] == "k" and draw(st.booleans())) for change in ("*= 2", "-= 1")
    )
    return [*loops[:2], *before, loops[2], f"            {update.format(result, term)}", *after]


@st.composite
def array_spellings(draw):
    (target, other), sign = draw(st.permutations("AC")), _one_of(draw, "+=", "-=", "=")
    source, shift = _one_of(draw, other, other, target), _one_of(draw, "r", "2 * r", "2 - r")
    gram = _one_of(draw, "{0}.T @ {0}", "{0} @ {0}.T + x", "{0}[1:].T @ {0}[:-1]").format(source)
    beside = f"{_one_of(draw, '+', '-', '*', '- 0.5 *')} ({_one_of(draw, source, other)} @ {other})"
    return _one_of(
        draw,
        [f"{target}[:] {sign} np.sum({source}[:, :, None] * B[None, :, :], axis={_one_of(draw, 1, 1, 0, 2)})"],
        ["for r in range(3):", f"    {target}[:4] {sign} {source}[{shift} : {shift} + 4, :2] @ B[2 * r : 2 * r + 2]"],
        ["for r in range(8):", f"    {target}[:] {sign} np.outer({other}[:, r], B[r])"],
        [
            "for r in range(6):",
            f"    {target}[r] {sign} np.sum({other}[r : r + 3, :2, None] * B[:6].reshape(3, 2, 8), axis=(0, 1))",
        ],
        ["for r in range(8):", f"    {target}[r, : r + 1] {sign} {other}[: r + 1] @ {other}[r]"],
        [f"{target}[:] {sign} np.einsum('pi,pq,qj->ij', {source}, B, {source})"],
        [f"{target}[:] {sign} {gram}"],
        [f"{target}[:] {sign} {source} @ {other} {beside}"],
        [f"{target}[:4] = {source}[:4] @ {other}", f"{target}[4:] {sign} {source}[4:] @ {other}"],
        [f"{target}[0] {sign} {source} @ x", f"{target}[1] = x @ {source}"],
        [f"{target}[:] {sign} (B[:2, :2] @ {source}.reshape(8, 2, 4) @ {other}[:4, :4]).reshape(8, 8)"],
    )


def spellings():
    return st.one_of(element_nests(), array_spellings())
