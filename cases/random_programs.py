"""Whole programs drawn by Hypothesis, and their check against NumPy: python -m cases.random_programs COUNT [FIRST]"""

import runpy
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import dace
import numpy as np
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

import sdfg_mma
from cases.oracle import check_like_numpy, plain_function
from cases.random_spellings import spellings

SIDE = 8
TYPES = {"A": "float64", "B": "float32", "C": "float64"}
HEAD = """import dace
import numpy as np
N = dace.symbol("N")
@dace.program
def drawn(A: dace.float64[8, 8], B: dace.float32[8, 8], C: dace.float64[8, 8], R: dace.float64[N, 8], x: dace.float64[8], s: dace.float64):
"""  # noqa: E501


@dataclass(frozen=True)
class Case:
    body: str
    rows: int  # of R
    special: float | None  # one element of A
    power: int  # R is scaled by 2^power, and s by its inverse
    aliased: bool  # whether A and C are one array

    def __repr__(self):
        return f"\n{self.body}\nrows={self.rows} special={self.special} power={self.power} aliased={self.aliased}"

    def arguments(self):
        rng = np.random.default_rng(0)
        a, b, c = (rng.integers(-2, 3, (SIDE, SIDE)).astype(dtype) for dtype in TYPES.values())
        a[2, 3] = a[2, 3] if self.special is None else self.special
        rows, x = (rng.integers(-2, 3, shape).astype(float) for shape in ((self.rows, SIDE), SIDE))
        return a, b, a if self.aliased else c, rows * 2.0**self.power, x, 2.0**-self.power


@st.composite
def slices(draw, length):
    """Text that takes this many of SIDE elements."""
    step = draw(st.sampled_from([step for step in (1, 1, 1, 2, 3, -1, -2) if abs(step) * (length - 1) < SIDE]))
    low = draw(st.integers(0, SIDE - 1 - abs(step) * (length - 1))) if length else draw(st.integers(0, SIDE))
    high = low + abs(step) * (length - 1) + 1 if length else low
    start, stop = (low, high) if step > 0 or not length else (high - 1, low - 1 if low else "")
    stop = draw(st.sampled_from(["", 100, stop])) if stop == SIDE and length and step > 0 else stop
    start = draw(st.sampled_from([start, start - SIDE])) if start < SIDE else start
    return f"{start}:{stop}" + (f":{step}" if step != 1 else "")


@st.composite
def matrices(draw, rows, columns, names="ABC"):
    name = draw(st.sampled_from(names))
    if names == "ABC" and draw(st.integers(0, 3)) == 0:
        return f"{name}[{draw(slices(columns))}, {draw(slices(rows))}].T"
    is_whole = (rows, columns) == (SIDE, SIDE) and names == "ABC" and draw(st.booleans())
    return name if is_whole else f"{name}[{draw(slices(rows))}, {draw(slices(columns))}]"


LENGTHS = st.sampled_from([8, 8, 8, 4, 4, 3, 1, 0])


@st.composite
def values(draw, rows, columns, product):
    depth = draw(LENGTHS)
    core = draw(matrices(rows, columns))
    if product:
        left, right = draw(matrices(rows, depth)), draw(matrices(depth, columns))
        forms = [f"{left} @ {right}", f"np.dot({left}, {right})", f"(0.5 * {left}) @ {right}"]
        core = draw(st.sampled_from([*forms, f"np.einsum('ik,kj->ij', {left}, {right})"]))
    others = [draw(matrices(rows, columns)), f"x[{draw(slices(columns))}]", draw(matrices(rows, 1))]
    other = draw(st.sampled_from(others))
    return draw(st.sampled_from([core, f"{core} + {other}", f"{other} - 2 * ({core})", f"np.maximum({core}, {other})"]))


@st.composite
def vectors(draw, length):
    part, index = draw(slices(length)), draw(st.integers(-SIDE, SIDE - 1))
    name = draw(st.sampled_from("ABC"))
    return draw(st.sampled_from([f"x[{part}]", f"{name}[{index}, {part}]", f"{name}[{part}, {index}]"]))


@st.composite
def vector_values(draw, length, product):
    depth = draw(LENGTHS)
    wide, tall, other = draw(matrices(length, depth)), draw(matrices(depth, length)), draw(vectors(depth))
    if product:
        return draw(st.sampled_from([f"{wide} @ {other}", f"{other} @ {tall}"]))
    extremes = [f"np.max({wide}, axis=1)", f"{tall}.min(axis=0)"] * (depth > 0)
    return draw(st.sampled_from([f"np.sum({wide}, axis=1)", f"{tall}.sum(axis=0)", draw(vectors(length)), *extremes]))


def vector_store(target, sign, value):
    """Between overlapping vectors of different steps, NumPy itself reads what it has overwritten."""
    return f"{target} {sign} {value}" + (".copy()" if value[0] == target[0] and "@" not in value else "")


@st.composite
def temporaries(draw, rows, columns, product):
    """One of another type, filled and then read."""
    dtype, value = draw(st.sampled_from(["float32", "float64"])), draw(values(rows, columns, product))
    use = draw(st.sampled_from(["{}", "{} * 2", "np.sum({}, axis=0)"]))
    name = f"T{rows}{columns}{dtype}"
    return [
        f"{name} = np.empty(({rows}, {columns}), np.{dtype})",
        f"{name}[:] = {value}",
        f"{draw(matrices(rows, columns, 'ACB'))} = {use.format(name)}",
    ]


@st.composite
def between_products(draw, product):
    """Maps, reductions and scalars that may merge with each other, or with a product."""
    side, axis, kind = (
        draw(st.sampled_from([8, 4])),
        draw(st.integers(0, 1)),
        draw(st.sampled_from(["sum", "max", "min"])),
    )
    value, other, target = draw(values(side, 8, product)), draw(matrices(side, 8)), draw(matrices(side, 8, "AC"))
    times = f" @ {draw(st.sampled_from('ABC'))}" if product else " + 1"
    wide, picks = "np.concatenate((A, C, A), axis=1)", "np.array([3, -1, 0, 3, 7, 2, -8, 5])"
    pooled = draw(st.sampled_from("ABC"))
    forms = [
        [f"{target} = {value} - np.{kind}({value}, axis={axis}, keepdims=True)"],
        [f"{target} -= np.{kind}({value}) * {other}"],
        [f"{target} = np.reshape(np.reshape({value}, (2, {side * 4})) + 1, ({side}, 8)) * {other}"],
        [f"{target} = np.reshape(({value}).T * 2, ({side}, 8)) - np.mean({other}, axis=0)"],
        [f"{target} = ({other} * x + 1){times}"],
        [f"{target} = np.where({other} > 0, {other}, 2.0){times}"],
        [f"{target} = A[{picks}][:{side}]{times}"],
        [f"x += np.{kind}({f'B @ {wide}' if product else wide} - 1, axis=1)"],
        [f"x[:] = x * np.dot(x, {draw(vectors(8))}) - x[{draw(st.integers(-8, 7))}]"],
        [
            "for i in range(4):",
            "    for j in range(4):",
            f"        {draw(st.sampled_from('AC'))}[i, j] = np.{kind}({pooled}[2 * i : 2 * i + 2, j : j + 3])",
        ],
        [
            "for i in range(8):",
            f"    for j in range({draw(st.sampled_from(['8', 'i']))}):",
            "        if B[i, j] > 0:",
            f"            C[i, j] = {draw(st.sampled_from('AC'))}[{draw(st.sampled_from(['i, j', 'j, i']))}] + 1",
        ],
    ]
    return draw(st.sampled_from(forms))


@st.composite
def statements(draw, product):
    rows, columns, sign = draw(LENGTHS), draw(LENGTHS), draw(st.sampled_from(["=", "=", "+=", "-="]))
    target, other = draw(st.permutations("AC"))
    times = f" @ {draw(st.sampled_from('ABC'))}" if product else " * 2"
    store = f"{draw(matrices(rows, columns, 'ACB'))} {sign} {draw(values(rows, columns, product))}"
    steps = draw(st.sampled_from(["range(8)", "range(7, -1, -1)", "range(6, -1, -3)", "range(1, 8, 3)", "range(0)"]))
    source = draw(st.sampled_from([target, other]))
    return draw(
        st.sampled_from(
            [
                [store],
                [store],
                [vector_store(draw(vectors(rows)), sign, draw(vector_values(rows, product)))],
                [vector_store(draw(vectors(columns)), "=", draw(vector_values(columns, product)))],
                draw(temporaries(rows, columns, product)),
                [f"if x[{draw(st.integers(-8, 7))}] > 0:", f"    {store}", "else:", "    x += 1"],
                ["for i in range(2):", f"    {store}"],
                [f"for i in {steps}:", f"    {target}[i] {sign} {source}[i - 1]{times}"],
                [f"for i in {steps}:", f"    {target}[i : i + 3] {sign} {source}[i : i + 3]{times}"],
                [f"x = x{times} + 1"],
                ["for i in range(2):", f"    x = x{times}"],
                [
                    f"{target} {sign.replace('=', '+=') if sign == '=' else sign} (s * R).T @ (R * s)"
                    if product
                    else "R *= 1"
                ],
            ]
        )
    )


@st.composite
def cases(draw):
    lines = [line for product in draw(st.permutations([True, False, False])) for line in draw(statements(product))]
    for product in (False, True):
        place = draw(
            st.sampled_from([n for n, line in enumerate([*lines, "end"]) if line[0] != " " and line != "else:"])
        )
        lines[place:place] = draw(between_products(product))
    lines += draw(spellings())
    lines.append(f"return x, {draw(values(draw(LENGTHS), draw(LENGTHS), False))}")
    return Case(
        "\n".join(f"    {line}" for line in lines),
        rows=draw(st.sampled_from([5, 1, 0])),
        special=draw(st.sampled_from([None, None, np.inf, np.nan])),
        power=draw(st.sampled_from([0, 600, -600])),
        aliased=draw(st.integers(0, 7)) == 7,
    )


def check(case, folder):
    """Small integers, so every order of summing gives the same."""
    (file := Path(folder, f"drawn_{len(list(Path(folder).iterdir()))}.py")).write_text(HEAD + case.body)
    program = runpy.run_path(str(file), run_name="module")["drawn"]
    assert isinstance(program, dace.frontend.python.parser.DaceProgram)
    for fuse in (True, False):
        run, arguments = sdfg_mma.compile(program, "sm_80", "emulator", fuse=fuse), case.arguments()
        try:
            check_like_numpy(run, plain_function(program, {}), *arguments, rtol=1e-6)
        except sdfg_mma.MmaError as refusal:
            if not (case.aliased and "share memory" in str(refusal)):
                raise
            np.testing.assert_array_equal(arguments[0], case.arguments()[0])


def drawn_case(number):
    """Hypothesis begins with simple ones and then varies them, so each has a seed of its own."""
    found = []

    @seed(number)
    @settings(max_examples=12, database=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(cases())
    def collect(case):
        found.append(case)

    collect()
    return found[-1]


def main(count, start=0):
    failures = 0
    for number, case in enumerate(map(drawn_case, range(start, start + count)), 1):
        with tempfile.TemporaryDirectory() as folder:
            try:
                check(case, folder)
            except Exception as error:
                failures += 1
                print(f"FAILED {start + number - 1} {case}\n{type(error).__name__}: {error}", flush=True)
        print(f"{number} programs, {failures} failed", flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
