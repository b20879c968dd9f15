"""The quick ways to compile give what DaCe's whole runtime gives under nvcc and g++, or else nothing."""

import os
import re

import pytest

from sdfg_mma import toolchain
from sdfg_mma.building import device_compiler, headers, nvrtc
from sdfg_mma.cache import Cache, key_of
from sdfg_mma.errors import MissingTool, ToolFailure
from sdfg_mma.runtime.diagnosis import diagnose

REALS = ("dace::float16", "float", "double")
UNARY = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p sinh cosh tanh asin acos atan asinh acosh atanh floor ceil trunc"
UNARY += " round rint erf abs Abs sign sign_numpy_2 heaviside reciprocal sin cos tan"
BINARY = "min max Min Max fmin fmax fmod atan2 hypot copysign dace::math::pow"
IN_DACE = "sqrt exp exp2 log tanh sin cos"


def expressions():
    """Each with the types of its x and y."""
    yield from ((f"{name}(x)", one, one) for name in UNARY.split() for one in REALS)
    yield from ((f"dace::math::{name}(x)", one, one) for name in IN_DACE.split() for one in REALS)
    yield from ((f"{name}(x)", "int", "int") for name in ["sqrt", "floor", "abs", "sign", "dace::math::sqrt"])
    yield from ((f"{name}(x)", one, one) for name in ["isnan", "isinf", "isfinite", "signbit"] for one in REALS[1:])
    pairs = [(one, one) for one in REALS] + [("float", "double"), ("float", "int"), ("double", "int")]
    pairs += [("dace::float16", "float")]
    yield from ((f"{name}(x, y)", *pair) for name in BINARY.split() for pair in pairs)
    yield from ((f"x {sign} y", *pair) for sign in "+*/<" for pair in pairs)
    integers = [("int", "int"), ("int", "int64_t"), ("uint8_t", "int")]
    yield from ((f"{name}(x, y)", *pair) for name in ["py_mod", "py_floor", "int_ceil", "Min"] for pair in integers)
    yield from ((text, *pair) for text in ("IfExpr(x > y, x, y)", "py_mod(x, y)", "pow(x, y)") for pair in pairs[1:6])


def functions_of(ptx):
    """By name, without what only numbers them."""
    bodies = re.findall(r"\.entry (f\d+)\(.*?\)(.*?^\})", ptx, re.DOTALL | re.MULTILINE)
    return {name: re.sub(r"//.*|\d+(?=_\d)|(?<=depot)\d+|\s+", "", body) for name, body in bodies}


def test_nvrtc_computes_exactly_as_nvcc():
    cases = list(expressions())
    source = "#include <dace/dace.h>\n#include <sdfg_mma/sizes.h>\n" + "".join(
        f'extern "C" __global__ void f{number}({x} x, {y} y, double *r) {{ *r = {text}; r[1] = sizeof({text}); }}\n'
        for number, (text, x, y) in enumerate(cases)
    )
    options = ["-std=c++20", "-arch=compute_80", "-fmad=false", "-DWITH_CUDA", f"-I{headers.OURS}", f"-I{headers.DACE}"]
    quick = nvrtc.translate(source, [f"-I{headers.DEVICE_EXCERPT}", *options])
    whole = Cache().get_or_make(
        key_of("ptx", source, options, headers.device_digest(), toolchain.cuda_release()),
        lambda: device_compiler._nvcc(source, "all.cu", *options, "-ptx", "--expt-relaxed-constexpr")[0],
    )
    ours, theirs = functions_of(quick), functions_of(whole.decode())
    assert len(theirs) == len(cases)
    assert [case for number, case in enumerate(cases) if ours[f"f{number}"] != theirs[f"f{number}"]] == []


@pytest.mark.parametrize("text", ["x * 2.5f", "conj(x)", "dace::math::exp(x)"])
def test_nvrtc_leaves_complex_arithmetic_to_nvcc(text):
    source = f"#include <dace/dace.h>\n__global__ void f(dace::complex64 *r) {{ auto &x = r[1]; r[0] = {text}; }}"
    options = ["-std=c++20", f"-I{headers.DEVICE_EXCERPT}", f"-I{headers.OURS}", f"-I{headers.DACE}"]
    assert nvrtc.translate(source, options) is None
    assert nvrtc.translate(source.replace("complex64", "float32"), options)


@pytest.mark.parametrize("text", [None, "exp(x)", "min(x, x)", "dace::math::pow(x, 2)", "h + 1", "z * z"])
def test_the_hosts_excerpt_computes_nothing_but_sizes(text, tmp_path):
    head = "#include <dace/dace.h>\n#include <sdfg_mma/host.h>\n#include <sdfg_mma/modules.h>\n"
    body = f"auto f(double x, dace::float16 h, dace::complex64 z) {{ return {text or 'int_ceil(Min(5, 7), 2)'}; }}"
    (file := tmp_path / "host.cpp").write_text(f"{head}{body}\nstatic_assert(sizeof(abs(0.5)) == 8);")
    folders = headers.HOST_EXCERPT, headers.OURS, headers.DACE, toolchain.toolkit_root() / "include"
    command = "g++", "-std=c++20", "-fsyntax-only", "-DSDFG_MMA_LINKS_RUNTIME", *(f"-I{one}" for one in folders), file
    if text is None:
        assert "error" not in toolchain.run_tool(*command)
    else:
        with pytest.raises(ToolFailure, match=r"host\.cpp:4:\d+: error"):
            toolchain.run_tool(*command)


@pytest.mark.parametrize(
    "excerpt", [[], [headers.HOST_EXCERPT], [headers.DEVICE_EXCERPT]], ids=["whole", "host", "device"]
)
def test_an_extreme_keeps_64_bits_whatever_comes_first(excerpt, tmp_path):
    source = """#include <dace/dace.h>
        static_assert(sizeof(Max(0, int64_t(1))) == 8 && sizeof(Min(4000000000U, 1, int64_t(1))) == 8);
        static_assert(sizeof(Max(0, 0.5)) == 8 && sizeof(Min(0, 1)) == 4);"""
    folders = [f"-I{one}" for one in (*excerpt, headers.OURS, headers.DACE, toolchain.toolkit_root() / "include")]
    if headers.DEVICE_EXCERPT in excerpt:
        assert nvrtc.translate(source, ["-std=c++20", *folders])
    else:
        (file := tmp_path / "host.cpp").write_text(source.replace("\n", "\n#include <sdfg_mma/sizes.h>\n", 1))
        assert "error" not in toolchain.run_tool("g++", "-std=c++20", "-fsyntax-only", *folders, file)


@pytest.fixture
def old_nvcc(tmp_path, monkeypatch):
    (script := tmp_path / "nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 12.2, V12.2.140'\n")
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return script


def test_an_old_nvcc_on_the_path_does_not_hide_the_wheels(old_nvcc):
    assert all("site-packages" in str(toolchain.find_tool(name)) for name in ("nvcc", "cuobjdump"))
    toolchain.check_can_build("120")


def test_doctor_and_the_build_agree_on_what_an_old_nvcc_cannot_do(old_nvcc, monkeypatch):
    monkeypatch.setattr(toolchain, "_in_wheels", lambda pattern: [])
    with pytest.raises(MissingTool, match=r"CUDA 12.2, and sm_120 needs 12.8"):
        device_compiler.translate("// never built", "120", "", Cache())
    (targets,) = (finding.detail for finding in diagnose() if finding.subject == "targets")
    assert targets == "sm_75, sm_80, sm_86, sm_90"
