"""Redraws the pictures in this folder."""

import runpy
from pathlib import Path

import dace
import numpy as np

import sdfg_mma
from sdfg_mma import MmaTiling, TensorLayout, display, expand_mma_standalone, get_arch

FOLDER = Path(__file__).parent


@dace.program
def network(X: dace.float32[256, 256], W: dace.float32[256, 256], Y: dace.float32[256, 256]):
    first = np.maximum(X @ W, 0)
    normed = first / np.sqrt(np.sum(first * first, axis=1))[:, None]
    second = np.maximum(normed @ W, 0)
    Y[:] = second @ W
    if np.max(Y) > 100:
        Y /= 2


@dace.program
def attention(Q: dace.float16[256, 64], K: dace.float16[256, 64], V: dace.float16[256, 64]):
    s = (Q @ K.T).astype(np.float32) * 0.125
    p = np.exp(s - np.max(s, axis=1)[:, None])
    return (p / np.sum(p, axis=1)[:, None]).astype(np.float16) @ V


def attention_kernel():
    sdfg_mma.optimize(sdfg := attention.to_sdfg(), "sm_90")
    return next(one for one in sdfg.all_sdfgs_recursive() if one.name.startswith("attention_warp_specialized"))


def pictures():
    instruction = get_arch("sm_80").instruction("float16")
    layouts = TensorLayout((300, 160)), TensorLayout((160, 560)), TensorLayout((300, 560))
    tiling = MmaTiling(instruction=instruction, wave_tile=(4, 8), warps=(2, 2), k_depth=64, main_loop="pipelined")
    sdfg = expand_mma_standalone("sm_80", tiling, *layouts, "float16", "float32", k_block_multiple=2)
    direct = expand_mma_standalone("sm_80", None, *layouts, "float16", "float32", include_c_add=True)
    return {
        "fragment.svg": display.draw_fragment(instruction, "A"),
        "tiling.svg": display.draw_tiling(sdfg),
        "swizzle.svg": display.draw_swizzle(sdfg),
        "program.svg": display.draw_program(sdfg_mma.compile(network, "sm_90", "emulator")),
        "attention.svg": display.draw_outline(attention_kernel(), depth=3),
        "outline.svg": display.draw_outline(direct),
        "errors.svg": runpy.run_path(str(FOLDER / "errors.py"), run_name="errors")["draw_errors"](),
    }


if __name__ == "__main__":
    for name, picture in pictures().items():
        picture.save(FOLDER / name)
