"""Symbols of other types, constants, and what saving does to them."""

import dace
import numpy as np
import pytest
from counting import our_kernels
from dace.libraries import blas
from users_programs import CASES

import sdfg_mma
from cases.graphs import nodes_of, product_graph, snapshot
from cases.oracle import array_for, check_call
from sdfg_mma import MmaError
from sdfg_mma.nodes import FragmentScale
from sdfg_mma.runtime.sizes import ProductSizes


def check_product(run, sizes):
    rng = np.random.default_rng(0)
    arguments = {name: array_for(run.sdfg.arrays[name], sizes, rng) for name in "ABC"}
    check_call(run, lambda A, B, C: np.copyto(C, A @ B), arguments)


def test_unsigned_sizes_are_clipped_like_signed_ones():
    u, v, w = dace.symbol("U", dace.uint32), dace.symbol("V", dace.uint32), dace.symbol("W", dace.uint64)
    run = sdfg_mma.compile(product_graph(shapes=((u, w), (w, v), (u, v)))[0], "sm_90", "emulator")
    for sizes, kernels in (
        ((7, 5, 6), ["direct"]),
        ((9, 2, 40), ["vector"]),
        ((72, 24, 16), ["warp_specialized"]),
        ((131, 133, 135), ["pack", "warp_specialized"]),
    ):
        check_product(run, dict(zip("UVW", sizes, strict=True)))
        assert our_kernels(run) == kernels


def test_a_specialized_symbol():
    sdfg, _ = product_graph()
    sdfg.specialize({"K": 24})
    check_product(run := sdfg_mma.compile(sdfg, "sm_80", "emulator", strict=True), {"M": 9, "N": 16, "K": 24})
    assert our_kernels(run) == ["pipelined"]


@pytest.mark.parametrize("alpha", [1 / 3, 0.1 + 0.2, 1e-300, 1 / 3 - 2j / 7])
def test_a_factor_keeps_every_bit_when_saved(alpha):
    sdfg, _ = product_graph(blas.Gemm("gemm", alpha=alpha), types=("complex128",) * 3)
    sdfg_mma.optimize(sdfg, "sm_80", wave_tile_hint=(1, 1))
    assert {complex(node.factor) for node in nodes_of(dace.SDFG.from_json(snapshot(sdfg)), FragmentScale)} == {alpha}


@pytest.mark.parametrize("name", ["b4_3", "cholesky_column", "nested_alias", "tdot", "vecvec", "loop_growing_k"])
@pytest.mark.parametrize("route", ["optimize", "on_the_host"])
def test_graphs_with_copies_and_views_are_valid_when_loaded(name, route):
    sdfg = CASES[name].to_sdfg()
    if route == "optimize":
        sdfg_mma.optimize(sdfg, "sm_90")
    else:
        assert sdfg.apply_transformations_repeated(sdfg_mma.GpuMmaExpander, options={"arch": "sm_90"}) == 1
    loaded = dace.SDFG.from_json(snapshot(sdfg))
    loaded.validate()
    assert [type(node) for node in nodes_of(loaded)] == [type(node) for node in nodes_of(sdfg)]


def test_a_copy_too_large_for_32_bit_symbols_is_refused():
    sdfg_mma.optimize(sdfg := CASES["nested_alias"].to_sdfg(), "sm_90")
    ProductSizes(sdfg).check({"N": 46340})
    with pytest.raises(MmaError, match="too large for 32-bit symbols"):
        ProductSizes(sdfg).check({"N": 46341})
