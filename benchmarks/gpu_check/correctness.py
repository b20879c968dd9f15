"""What is checked for correctness. Each case runs in a process of its own."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import sdfg_mma
from benchmarks.gpu_check import has_torch_for_gpus
from cases import fused_programs, grouped, nibbles, programs
from cases.configurations import CONFIGURATIONS, Operands, draw_sizes
from cases.graphs import M, N
from cases.oracle import arguments_for
from cases.structured import SYMMS, SYMVS, TRMMS, check_calls, graph_for
from sdfg_mma.arch.gpus import present_compute_capability, runs_on

KERNELS, PROGRAMS, FUSED = list(CONFIGURATIONS), list(programs.PROGRAMS), list(fused_programs.FUSED)
_TRIANGLES = {
    "trmm_float16": TRMMS[12],
    "trmm_float64": TRMMS[9].with_flags(beta=2),
    "trmm_complex64": TRMMS[22],
    "symm_float32": SYMMS[2],
    "symv_float32": SYMVS[2],
    "symv_complex128": SYMVS[1],
}
_NIBBLES = {"int4": ("int4", "int4"), "uint4_by_int4": ("uint4", "int4")}
_GROUPED = {"groups_by_offsets": grouped.by_offsets, "groups_by_blocks": grouped.by_blocks}
ANYWHERE = [*KERNELS, *PROGRAMS, *FUSED, *_TRIANGLES, *_NIBBLES, *_GROUPED]
DEVICE_ARRAYS, CUDA_GRAPH, TUNING = ONLY_ON_A_GPU = "device_arrays", "cuda_graph", "tuning"
_PROGRAM_OF = {DEVICE_ARRAYS: "mm", CUDA_GRAPH: "added_into_wider", TUNING: "mm"}
_FOR_EACH_VARIANT = [
    (*sizes, 1)
    for sizes in (
        (2048, 2048, 2048),
        (4200, 4200, 256),
        (1024, 1024, 1024),
        (128, 128, 65536),
        (128, 256, 8192),
        (16, 8192, 8192),
        (512, 512, 512),
        (3, 40, 2**20),
        (900, 2, 99),
    )
]


def runs_on_present_gpu(name: str) -> bool:
    present = present_compute_capability()
    return (
        name not in CONFIGURATIONS or present is None or runs_on(sdfg_mma.get_arch(CONFIGURATIONS[name].arch), present)
    )


def compile_case(name: str, device: str) -> Any:
    if name in CONFIGURATIONS:
        return sdfg_mma.compile(CONFIGURATIONS[name].expand(), device=device)
    if name in _TRIANGLES:
        return sdfg_mma.compile(graph_for([_TRIANGLES[name]], name.partition("_")[2], M, N), device=device)
    if name in _NIBBLES:
        return sdfg_mma.compile(nibbles.symbolic_graph(None, _NIBBLES[name], (1, 0)), device=device)
    if name in _GROUPED:
        return sdfg_mma.compile(_GROUPED[name](), device=device)
    if name in FUSED:
        return sdfg_mma.compile(fused_programs.FUSED[name], device=device)
    return sdfg_mma.compile(programs.PROGRAMS[_PROGRAM_OF.get(name, name)], device=device, fuse=name != CUDA_GRAPH)


def check_case(name: str, device: str, large: bool) -> dict[str, Any]:
    """Raises AssertionError for a wrong result. `large` adds sizes that fill a GPU many times over."""
    run = compile_case(name, device)
    if name in ONLY_ON_A_GPU:
        return {DEVICE_ARRAYS: _check_device_arrays, CUDA_GRAPH: _check_cuda_graph, TUNING: _check_tuning}[name](run)
    if name in _GROUPED:
        return _check_groups(run, name == "groups_by_offsets", large)
    if name in _TRIANGLES:
        sizes = [(1, 1), (33, 17), (264, 136), *([(1100, 2), (2051, 1029), (1024, 4096)] if large else [])]
        for size in sizes:
            check_calls(run, run.sdfg, [_TRIANGLES[name]], *size)
        return {"calls": len(sizes)}
    if name in _NIBBLES:
        sizes = [(19, 21, 75), (136, 72, 608), *([(1027, 2050, 1001), (2048, 1024, 512)] if large else [])]
        for size, unit in itertools.product(sizes, (2, 32)):
            nibbles.check_call(run, _NIBBLES[name], (1, 0), size, unit)
        return {"calls": 2 * len(sizes)}
    if name in FUSED:
        sizes = [(7, 5, 6, 2, 1), (136, 72, 40, 3, 29), *([(1032, 776, 64, 5, 5000)] if large else [])]
        for size in sizes:
            inexact = {"tolerance": 2**-8, "scale": 1 / 8} if name == "mlp" else {}
            fused_programs.check_fused(
                run, fused_programs.FUSED[name], dict(zip("MNKPE", size, strict=True)), **inexact
            )
        return {"calls": len(sizes)}
    if name in PROGRAMS:
        sizes = [(7, 5, 6, 2), (136, 72, 40, 3), *([(1032, 776, 264, 5)] if large else [])]
        sizes += _FOR_EACH_VARIANT if large and name == "mm" else []
        for size in sizes:
            programs.check_program(run, name, dict(zip("MNKP", size, strict=True)))
        return {"calls": len(sizes)}

    configuration, rng = CONFIGURATIONS[name], np.random.default_rng(0)
    calls = [((1, 1, 1), (0, 0, 0)), ((0, 5, 3), (0, 0, 0)), ((9, 17, 0), (0, 0, 0)), ((33, 40, 50), (1, 0, 3))]
    if device == "gpu":
        calls += [(draw_sizes(configuration.tiling, rng), (0, 0, index % 2)) for index in range(16 if large else 3)]
    if large:
        calls += [((3000, 2600, 1000), (0, 0, 0)), ((2305, 4099, 333), (0, 0, 1)), ((1023, 1021, 589), (1, 3, 1))]
    for sizes, skews in calls:
        operands = Operands(configuration, sizes, rng, skews)
        run(**operands.arguments)
        operands.check()
    return {"calls": len(calls)}


def _check_groups(run: Any, by_offsets: bool, large: bool) -> dict[str, Any]:
    """A call with a bad offset or index must raise, and leave the program fit for the next."""
    sizes = [(9, 5, 3, 2), (300, 32, 40, 6), *([(8192, 512, 1408, 64), (512, 1024, 1024, 64)] if large else [])]
    x, w = np.ones((8, 8) if by_offsets else (2, grouped.BLOCK, 8), "e"), np.ones((1, 8, 8), "e")
    try:
        run(x, w, np.array([0, 9], np.int32), x.copy())
    except sdfg_mma.MmaError as error:
        assert "correct the array" in str(error), error
    else:
        raise AssertionError("a bad offset or index passed")
    for rows, depth, width, groups in sizes:
        if by_offsets:
            grouped.check_offsets(run, grouped.uneven_offsets(rows, groups), rows, depth, width)
        else:
            grouped.check_blocks(run, np.arange(-(-rows // grouped.BLOCK)) * 7 % groups, groups, depth, width)
    return {"calls": len(sizes) + 1}


def _check_cuda_graph(run: Any) -> dict[str, Any]:
    """A call that packs, cuts K and has a temporary is captured on a new stream; then its workspace grows."""
    import cupy

    (m, n, k), stream = (130, 131, 8191), cupy.cuda.Stream(non_blocking=True)
    a, b, c = cupy.ones((m, k), "f2"), cupy.ones((k, n), "f2"), cupy.zeros((m, n), "f4")
    call = run.prepare(A=a, B=b, C=c)
    call()
    cupy.cuda.Device().synchronize()
    with stream:
        stream.begin_capture()
        call()
        graph = stream.end_capture()
        run(A=cupy.ones((4 * m, k), "f2"), B=b, C=cupy.zeros((4 * m, n), "f4"))
        for _ in range(3):
            graph.launch(stream)
        assert bool((c == 4 * k).all())
    return {"replays": 3}


def _check_tuning(run: Any) -> dict[str, Any]:
    sizes = {"M": 1032, "N": 776, "K": 264}
    (tuned,) = sdfg_mma.tune(programs.mm, candidates=2, **arguments_for(programs.mm, sizes))
    run = sdfg_mma.compile(programs.mm)
    assert str(tuned.winner) in run.report[0].explanation.splitlines()[0]
    programs.check_program(run, "mm", sizes)
    return {"winner": str(tuned.winner)}


def _check_device_arrays(run: Any) -> dict[str, Any]:
    """CuPy and torch arrays are used in place and in stream order, may overlap, and may pass 2^31 elements."""
    import cupy

    size, checked = 2048, ["cupy"]
    with cupy.cuda.Stream(non_blocking=True):
        a, b, c = (cupy.zeros((size, size), dtype) for dtype in ("f2", "f2", "f4"))
        call = run.prepare(A=a, B=b, C=c)
        for value in range(1, 9):  # a launch on another stream would see the values of an earlier round
            a += 1
            b[...] = 2
            call()
            assert int((c != 2 * value * size).sum()) == 0

    streams, odd = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)], size - 1
    products = [(cupy.full((odd, odd), value, "f2"), cupy.zeros((odd, odd), "f4")) for value in (1, 2)]
    cupy.cuda.Device().synchronize()
    for _ in range(8):  # both pack their operands at once, so each stream needs a workspace of its own
        for stream, (a, c) in zip(streams, products, strict=True):
            with stream:
                run(A=a, B=a, C=c)
    cupy.cuda.Device().synchronize()
    assert all(bool((c == odd * value**2).all()) for value, (_, c) in enumerate(products, 1))

    c = cupy.zeros((size, size), "f4")
    a = c.view("f2").reshape(-1)[: size * size].reshape(size, size)  # an input within the result
    a[...] = 1
    run(A=a, B=cupy.ones((size, size), "f2"), C=c)
    assert bool((c == size).all())

    with ThreadPoolExecutor(1) as fresh:  # the driver has no context in a new thread
        a, c = cupy.ones((size, size), "f2"), cupy.zeros((size, size), "f4")
        fresh.submit(run, A=a, B=a, C=c).result()
    cupy.cuda.Device().synchronize()
    assert bool((c == size).all())

    rows = 2**31 // size + 300
    a, c = cupy.ones((rows, size), "f2"), cupy.zeros((rows, 8), "f4")
    a[-200:] = 3
    run(A=a, B=cupy.ones((size, 8), "f2"), C=c)
    assert bool((c[:-200] == size).all()) and bool((c[-200:] == 3 * size).all())

    if not has_torch_for_gpus():
        return {"libraries": checked}
    import torch

    with torch.cuda.stream(torch.cuda.Stream()):
        a, b = (torch.randint(-3, 4, (size, size), device="cuda").half() for _ in range(2))
        c = torch.empty(size, size, device="cuda")
        run(a, b, c)
        assert torch.equal(c.double(), a.double() @ b.double())
        returned = compile_case("returned", "gpu")(a.bfloat16(), b.bfloat16())
        assert torch.equal(returned, c.bfloat16())
    return {"libraries": [*checked, "torch"]}
