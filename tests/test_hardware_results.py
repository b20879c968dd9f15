"""The emulator reproduces, bit for bit, whatever a GPU has recorded."""

import numpy as np

from benchmarks.gpu_check import ROOT, recording

RECORDINGS = sorted(recording.KEPT.glob("*.npz"))


def test_every_recording_replays_and_the_manual_says_whether_there_is_any():
    assert {file.name: set(recording.replay(file).values()) for file in RECORDINGS} == {
        file.name: {0} for file in RECORDINGS
    }
    manual = " ".join((ROOT / "docs" / "emulator.md").read_text().split())
    assert ("No GPU has recorded any yet" in manual) == (not RECORDINGS)


def test_a_recording_holds_the_product_and_one_changed_bit_would_show(tmp_path):
    assert recording.record(tmp_path, "emulator") == {"kernels": 1}
    with np.load(file := tmp_path / "sm_90.npz") as stored:
        ((name, bits),) = stored.items()
    a, b, y = (matrix.astype(float) for matrix in recording.operands_of(name).matrices.values())
    np.testing.assert_allclose(bits.view(np.float32), a @ b + y, rtol=0, atol=2**-20 * (abs(a) @ abs(b)).max())
    assert (bits.view(np.float32) != (a @ b + y).astype(np.float32)).any(), "no rounding of the hardware's would show"
    bits[3, 5] ^= 1
    np.savez(file, **{name: bits})
    assert recording.replay(file) == {name: 1}
