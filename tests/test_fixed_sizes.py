"""`symbols`, `sdfg.specialize` and `example`."""

import functools

import dace
import numpy as np
import pytest
from counting import our_kernels

import sdfg_mma
from cases.graphs import K, M, N, product_graph
from cases.oracle import arguments_for, check_call, plain_function
from cases.programs import P, mm
from sdfg_mma import MmaError

SIZES = {"M": 72, "N": 64, "K": 48}
WIDE = dace.symbol("WIDE", dace.int64)


def specialized(source, symbols):
    sdfg = source.to_sdfg()
    sdfg.specialize(symbols)
    return sdfg


@functools.cache
def fixed(way):
    if way == "symbols":
        return sdfg_mma.compile(mm, "sm_90", "emulator", symbols=SIZES)
    return sdfg_mma.compile(specialized(mm, SIZES), "sm_90", "emulator")


@pytest.mark.parametrize("way", ["symbols", "specialize"])
def test_fixed_sizes_give_the_kernels_of_constant_ones(way):
    run, constant = fixed(way), product_graph(shapes=((72, 48), (48, 64), (72, 64)))[0]
    check_call(run, plain_function(mm, SIZES), arguments_for(mm, SIZES))
    assert our_kernels(run) == ["warp_specialized"] and run.report[0].extents == (72, 64, 48)
    names = [kernel.name for kernel in sdfg_mma.compile(constant, "sm_90", "emulator").kernels]
    assert [kernel.name for kernel in run.kernels] == names and len(names) == 2
    run(**arguments_for(mm, SIZES), M=72)


@pytest.mark.parametrize("way", ["symbols", "specialize"])
def test_a_call_with_other_sizes_is_refused(way):
    for arguments in (arguments_for(mm, SIZES | {"M": 8}), arguments_for(mm, SIZES) | {"M": 8}):
        before = arguments["C"].copy()
        with pytest.raises(MmaError, match=r"(M = 72|fixed at 72).*compile for"):
            fixed(way)(**arguments)
        assert (arguments["C"] == before).all()


def test_only_the_variants_that_the_other_sizes_can_reach_remain():
    def vector_loops(symbols):
        (entry,) = sdfg_mma.optimize(specialized(mm, symbols), "sm_90")
        return [tiling.main_loop for tiling in entry.variants].count("vector"), len(entry.variants)

    assert [vector_loops(symbols)[0] for symbols in ({"K": 4096}, {"M": 4096})] == [2, 1]
    assert vector_loops({"M": 2}) == (1, 1)


@dace.program
def scale_rows(X: dace.float16[M, N], Y: dace.float32[M, N]):
    Y[:] = X / N


@dace.program
def nested(A: dace.float16[P, M, K], B: dace.float16[K, N], C: dace.float32[P, M, N]):
    for p in range(P):
        T = A[p] @ B
        scale_rows(T, C[p])


@pytest.mark.parametrize("simplify", [True, False])
def test_fixed_sizes_reach_loops_tasklets_and_nested_graphs(simplify):
    sizes = {"P": 2, "M": 24, "K": 16}
    run = sdfg_mma.compile(nested.to_sdfg(simplify=simplify), "sm_80", "emulator", symbols=sizes | {N: 32})
    arguments = arguments_for(nested, sizes | {"N": 32})
    run(**arguments)
    np.testing.assert_array_equal(arguments["C"], arguments["A"].astype(float) @ arguments["B"].astype(float) / 32)
    assert run.report[0].extents[1:] == (32, 16) and run.report[0].extents[0] in (24, 48)


def test_code_computes_in_a_fixed_symbols_own_type():
    @dace.program
    def square(r: dace.int64[1]):
        for i in dace.map[0:1]:
            with dace.tasklet:
                out >> r[i]  # noqa: F821
                out = WIDE * WIDE  # noqa: F841

    sdfg_mma.compile(square, "sm_80", "emulator", symbols={"WIDE": 10**6})(r := np.zeros(1, np.int64))
    assert r == 10**12


def test_a_graph_that_is_already_expanded_keeps_its_kernels():
    layouts = [sdfg_mma.TensorLayout(shape) for shape in ((M, 16), (16, 8), (M, 8))]
    sdfg = sdfg_mma.expand_mma_standalone("sm_80", None, *layouts, "float16", "float32")
    run, b = sdfg_mma.compile(sdfg, device="emulator", symbols={"M": 5}), np.ones((16, 8), np.float16)
    run(A=np.ones((5, 16), np.float16), B=b, Y=(y := np.zeros((5, 8), np.float32)))
    assert (y == 16).all() and our_kernels(run) == ["direct"] and not sdfg.constants
    with pytest.raises(MmaError, match="M = 5"):
        run(A=np.ones((6, 16), np.float16), B=b, Y=np.zeros((6, 8), np.float32))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"symbols": {"Q": 4}}, "no symbol Q: it has K, M, N"),
        ({"symbols": {"M": -1}}, "M cannot be fixed at -1"),
        ({"symbols": {"M": 2.5}}, "M cannot be fixed at 2.5"),
        ({"symbols": {"M": True}}, "M cannot be fixed at True"),
        ({"symbols": {"M": 2**31}}, "to 2147483647"),
        ({"symbols": [("M", 4)]}, "pass a dictionary"),
        ({"example": np.ones(3)}, "as a tuple or a dictionary"),
        ({"lazy": "no"}, "True or False"),
    ],
    ids=str,
)
def test_bad_options(options, complaint):
    with pytest.raises(MmaError, match=complaint):
        sdfg_mma.compile(mm, device="emulator", **options)


def test_a_graph_takes_no_example_and_no_second_value():
    with pytest.raises(MmaError, match="drop `example`"):
        sdfg_mma.compile(mm.to_sdfg(), device="emulator", example=())
    with pytest.raises(MmaError, match="already fixed at 4"):
        sdfg_mma.compile(specialized(mm, {"M": 4}), device="emulator", symbols={"M": 5})


@dace.program
def bare(a, b, scale):
    return scale * (a @ b)


@pytest.mark.parametrize("by_name", [False, True])
def test_an_example_gives_a_program_its_types(by_name):
    a, b = np.ones((24, 16), np.float16), np.asfortranarray(np.arange(16 * 8, dtype=np.float16).reshape(16, 8) % 3)
    example = {"a": a, "b": b, "scale": np.float16(2)}
    run = sdfg_mma.compile(bare, "sm_80", "emulator", example=example if by_name else tuple(example.values()))
    np.testing.assert_array_equal(run(-a, b, 3), -3 * a @ b)
    assert our_kernels(run) == ["pipelined"] and (a == 1).all()
    with pytest.raises(MmaError, match="Argument a has shape"):
        run(a[:8], b, 3)


def test_a_program_without_annotations_asks_for_an_example():
    with pytest.raises(MmaError, match="example="):
        sdfg_mma.compile(bare, device="emulator")
    with pytest.raises(MmaError, match=r"line \d+: check its types and shapes.*mismatch 3 != 4"):
        sdfg_mma.compile(bare, device="emulator", example=(np.ones((2, 3)), np.ones((4, 5)), 1.0))
