"""Every one of the users' programs gives NumPy's answer, and every product in it is ours."""

import pytest
from counting import executed, our_kernels
from users_programs import CASES, REF, SIZES

import sdfg_mma
from cases.graphs import nodes_of
from cases.oracle import arguments_for, check_call, plain_function
from sdfg_mma.product.reading import PRODUCT_NODES

SEVERAL_TILES = {"M": 136, "N": 132, "K": 140, "L": 132, "P": 2, "H": 1}
WITHOUT_A_NODE = {"ein_bshd", "ein_three", "handwritten", "handwritten_tasklet"}
NARROW = {"bmm_decode", "matvec", "vecmat", "vecvec", "m_one", "n_one", "mk_one", "cholesky_column"}
INEXACT = {"gelu_mlp", "attention", "lu_trailing", "cholesky_column"}
OWN_SIZES = {
    "loop_growing_k": {"M": 70, "N": 66, "K": 4},
    "cholesky_column": {"N": 19},
    "tdot": SEVERAL_TILES | {"K": 12, "L": 11},
    "gelu_mlp": {"M": 66, "N": 40, "K": 36},
    "attention": {"M": 66, "N": 40, "K": 36, "H": 2},
}


@pytest.mark.parametrize("name", CASES)
def test_a_users_program(name):
    program = CASES[name]
    products = len(nodes_of(program.to_sdfg(), PRODUCT_NODES))
    run = sdfg_mma.compile(program, arch="sm_90", device="emulator")
    assert (products == 0) == (name in WITHOUT_A_NODE)
    products = products or (2 if name == "ein_three" else 1)
    assert [entry.expanded for entry in run.report] == [True] * products and not nodes_of(run.sdfg, PRODUCT_NODES)
    for sizes in (SIZES, OWN_SIZES.get(name, SEVERAL_TILES)):
        arguments = arguments_for(program, sizes, scale=1 / 8 if name in INEXACT else 1)
        if name == "branch":
            arguments["A"][0, 0] = 1
        check_call(run, REF.get(name) or plain_function(program, sizes), arguments, 1e-5 * (name in INEXACT))
        if name in NARROW:
            assert set(our_kernels(run)) == {"vector"}
        else:
            assert executed(run, "mma.sync|wgmma.mma_async") and run.report[0].tensor_cores
