"""The `create_*` builders, and what each node demands of its operands."""

import dace
import numpy as np
import pytest
from counting import executed

import sdfg_mma
from cases.graphs import GPU, M, nodes_of, snapshot
from sdfg_mma import MmaError, MmaTiling, get_arch
from sdfg_mma.nodes import FragmentAdd, FragmentFill, FragmentLoad, FragmentMma, FragmentStore

K16, K8 = (get_arch("sm_80").instruction("float16", (16, 8, k)) for k in (16, 8))
TILING = MmaTiling(instruction=K16, wave_tile=(1, 2))


def one_warp_kernel(threads=32, schedule=dace.ScheduleType.GPU_ThreadBlock, source="A[0:Min(16, M), 0:16]"):
    """Y = 1 + A @ B + Y for up to 16 rows, from blocks."""
    sdfg = dace.SDFG("from_blocks")
    for name, shape, dtype in (
        ("A", (M, 16), dace.float16),
        ("B", (16, 16), dace.float16),
        ("Y", (M, 16), dace.float32),
    ):
        sdfg.add_array(name, shape, dtype, storage=GPU)
    state = sdfg.add_state()
    grid, _ = state.add_map("grid", {"block": "0:1"}, dace.ScheduleType.GPU_Device)
    warp, _ = state.add_map("warp", {"thread": f"0:{threads}"}, schedule)
    where, result = {"inside": (grid, warp)}, "Y[0:Min(16, M), 0:16]"
    made = [
        sdfg_mma.create_fragment_fill(state, TILING, fragments="sums", value=1, **where),
        sdfg_mma.create_fragment_load(state, TILING, operand="A", source=source, fragments="a", **where),
        sdfg_mma.create_fragment_load(state, TILING, operand="B", source="B[0:16, 0:16]", fragments="b", **where),
        sdfg_mma.create_fragment_mma(state, TILING, a="a", b="b", accumulators="sums", **where),
        sdfg_mma.create_fragment_load(state, TILING, operand="Y", source=result, fragments="old", **where),
        sdfg_mma.create_eltwise_add_block(state, TILING, left="sums", right="old", **where),
        sdfg_mma.create_fragment_store(state, TILING, fragments="sums", destination=result, **where),
    ]
    return sdfg, made


def test_a_kernel_built_from_blocks_runs():
    sdfg, made = one_warp_kernel()
    kinds = [FragmentFill, FragmentLoad, FragmentLoad, FragmentMma, FragmentLoad, FragmentAdd, FragmentStore]
    assert [type(node) for node in made] == kinds
    assert (made[1].clips, made[2].clips) == ((True, False), (False, False))
    run, rng = sdfg_mma.compile(sdfg, arch="sm_80", device="emulator"), np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(np.float16) for shape in ((11, 16), (16, 16)))
    y = np.full((11, 16), 4, np.float32)
    run(A=a, B=b, Y=y)
    np.testing.assert_array_equal(y, 5 + a.astype(float) @ b.astype(float))
    assert executed(run, "mma.sync") == 2


def test_blocks_serialize_with_their_properties():
    sdfg, _ = one_warp_kernel()
    loaded = dace.SDFG.from_json(snapshot(sdfg))
    loaded.validate()
    for node, twin in zip(nodes_of(sdfg), nodes_of(loaded), strict=True):
        assert (type(twin), twin.operand, twin.record) == (type(node), node.operand, K16)
        assert getattr(twin, "clips", None) == getattr(node, "clips", None)
    assert nodes_of(loaded, FragmentFill)[0].value == 1


def swap_operands(sdfg, made):
    for edge in sdfg.start_state.in_edges(made[3]):
        edge.dst_conn = {"_a": "_accumulators", "_accumulators": "_a"}.get(edge.dst_conn, edge.dst_conn)


FAULTS = {
    "operand role is 'C'": lambda sdfg, made: setattr(made[1], "operand", "C"),
    "works on accumulators": lambda sdfg, made: setattr(made[0], "operand", "A"),
    "has type float64; it must be float16": lambda sdfg, made: setattr(sdfg.arrays["B"], "dtype", dace.float64),
    "has type float32; it must be float16": swap_operands,
    "a has storage GPU_Shared; it must be Register": lambda sdfg, made: setattr(
        sdfg.arrays["a"], "storage", dace.StorageType.GPU_Shared
    ),
    r"needs storage Register\(force=True\)": lambda sdfg, made: setattr(
        sdfg.arrays["sums"], "storage", dace.StorageType.Register
    ),
    "B has storage CPU_Heap": lambda sdfg, made: setattr(sdfg.arrays["B"], "storage", dace.StorageType.CPU_Heap),
    "window has shape": lambda sdfg, made: setattr(made[1], "clip_rows", False),
    "fragments of .*m16n8k8.* have shape": lambda sdfg, made: setattr(made[3], "instruction", K8.ptx),
    "layout of .* has gaps": lambda sdfg, made: setattr(sdfg.arrays["b"], "strides", (16, 8, 2)),
    "Unknown instruction": lambda sdfg, made: setattr(made[0], "instruction", "mma.magic"),
}


def validate_blocks(sdfg):
    for node in nodes_of(sdfg):
        node.validate(sdfg, sdfg.start_state)


@pytest.mark.parametrize("complaint", FAULTS)
def test_a_node_refuses_a_bad_operand(complaint):
    sdfg, made = one_warp_kernel()
    validate_blocks(sdfg)
    FAULTS[complaint](sdfg, made)
    with pytest.raises(MmaError, match=complaint):
        validate_blocks(sdfg)
    with pytest.raises(dace.sdfg.InvalidSDFGError):
        sdfg.validate()


def test_fragments_keep_the_role_that_they_were_loaded_for():
    sdfg, made = one_warp_kernel()
    made[1].operand = "B"
    with pytest.raises(MmaError, match=r"a has role B .* here it must have A"):
        made[3].validate(sdfg, sdfg.start_state)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"threads": 48}, "multiple of 32"),
        ({"schedule": dace.ScheduleType.Sequential}, "scope must be a GPU_ThreadBlock map"),
        ({"source": "A[0:17, 0:16]"}, r"window has shape \(17, 16\)"),
        ({"source": "Z[0:16, 0:16]"}, "no container 'Z'"),
    ],
)
def test_a_bad_scope_or_window(arguments, complaint):
    with pytest.raises(MmaError, match=complaint):
        validate_blocks(one_warp_kernel(**arguments)[0])
