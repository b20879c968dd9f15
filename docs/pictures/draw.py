"""Redraws the pictures in this folder."""

from pathlib import Path

from sdfg_mma import MmaTiling, TensorLayout, display, expand_mma_standalone, get_arch

FOLDER = Path(__file__).parent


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
        "outline.svg": display.draw_outline(direct),
    }


if __name__ == "__main__":
    for name, picture in pictures().items():
        picture.save(FOLDER / name)
