"""`make gpu-check`, rehearsed on the emulator."""

import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import sdfg_mma
from benchmarks.gpu_check import ROOT, correctness, guests, programs, schedule
from benchmarks.gpu_check.__main__ import CUT_OFF, FAILED
from benchmarks.gpu_check.schedule import PARTS, Job
from sdfg_mma.building.lowering import configured, lower_host
from sdfg_mma.passes.options import Options
from sdfg_mma.passes.pipeline import expand_for_call


def command(out, *arguments):
    return [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", out, "--commit", "abc", *arguments]


def results_in(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def test_every_part_rehearses(tmp_path):
    only = ["--only", "specialized", "pipelined", "mm", "bf16_RR", "fused_chain_f64", "512x512x512", "all"]
    only += ["program_column_sums"]
    subprocess.run(command(tmp_path, "--timeout", "900", *only, "--parts", *PARTS), cwd=ROOT, check=True)
    results = results_in(tmp_path)
    assert {result["part"] for result in results} == {"build", *PARTS}
    assert all(result["passed"] and result["card"] == "emulator" and result["commit"] for result in results)
    assert not any(key.endswith("_us") for result in results for key in result)


def test_a_kernel_that_outlasts_its_time_fails(tmp_path):
    only = ["--only", "direct", "--parts", "correctness", "--timeout", "0.1"]
    assert subprocess.run(command(tmp_path, *only), cwd=ROOT, check=False).returncode == FAILED
    assert "timed out" in (tmp_path / "results.jsonl").read_text()


def test_a_run_that_is_cut_off_keeps_its_results_and_can_be_resumed(tmp_path):
    run = command(tmp_path, "--only", "direct", "vector_across", "--parts", "correctness", "--resume")
    with subprocess.Popen(run, cwd=ROOT, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline().split()[:3] == ["ok", "correctness", "direct"]
        while not any(result.get("finished") for result in results_in(tmp_path)):
            assert process.poll() is None
        process.send_signal(signal.SIGTERM)
        assert "1 passed, 0 failed, 1 left" in process.stdout.read()
    assert process.returncode == CUT_OFF
    subprocess.run(run, cwd=ROOT, check=True)
    assert [result["name"] for result in results_in(tmp_path) if result.get("finished")] == ["direct", "vector_across"]


def test_the_most_valuable_jobs_come_first_and_every_case_once():
    stages = schedule.stages(PARTS[:-1], None, "emulator")
    jobs = [job for stage in stages for job in stage.jobs]
    assert jobs[0] == Job("correctness", "mm") and stages[1].jobs[0] == Job("timing", "bf16_RR")
    assert stages[2].jobs[0].part == "recording" and jobs[-1].part == "sanitizer"
    early = [job.name for stage in stages[:3] for job in stage.jobs if job.part == "correctness"]
    assert sorted(early) == sorted(correctness.ANYWHERE) and len(set(jobs)) == len(jobs)
    for stage in stages:
        assert stage.is_timed == any(job.part == "timing" for job in stage.jobs)
        assert not stage.is_timed or [job.name for job in stage.builds] == [job.name for job in stage.jobs]


def test_the_guests_run_on_a_gpu_and_the_one_that_takes_all_memory_runs_alone(monkeypatch):
    monkeypatch.setattr(schedule, "has_torch_for_gpus", lambda: True)
    monkeypatch.setattr(correctness, "runs_on_present_gpu", lambda name: True)
    names = [[job.name for job in stage.jobs] for stage in schedule.stages(["correctness"], guests.GROUPS, "gpu")]
    assert names == [[name for name in guests.GROUPS if name != guests.ALONE], [guests.ALONE]]


@pytest.mark.parametrize("name", ["program_conv3x3", "program_linear_backward"])
def test_a_program_is_not_blamed_for_rounding_less_than_numpy(name):
    assert [result.keys() for result in programs.measure(name, "emulator")] == [{"sizes"}]


@pytest.mark.parametrize(
    ("dtype", "error", "rounds_to_halves", "verdict"),
    [
        (np.float16, 0.002, False, True),
        (np.float16, 0.05, False, False),
        (np.float32, 0.002, False, False),
        (np.float32, 0.002, True, True),
        (np.float32, np.nan, True, False),
    ],
)
def test_a_result_is_judged_by_its_precision(dtype, error, rounds_to_halves, verdict):
    found, expected = {"Y": np.array([1, 0.5 + error], dtype)}, {"Y": np.array([1, 0.5], np.float32)}
    assert programs.agrees(found, expected, rounds_to_halves=rounds_to_halves) == verdict


def test_the_guests_programs_are_what_their_checks_count_on():
    run = sdfg_mma.compile(guests.chained, "sm_90", "emulator")
    assert len(run.report) == 2 and all(entry.tiling.main_loop == "warp_specialized" for entry in run.report)
    a, y = np.arange(48, dtype=np.float16).reshape(3, 16), np.zeros(3, np.float16)
    sdfg_mma.compile(guests.mapped, "sm_90", "emulator", fuse=False)(a, np.ones((16, 8), np.float16), y)
    np.testing.assert_array_equal(y, a.sum(axis=1) + 1)
    for program, products in ((guests.conjugable, 1), (guests.narrow, 2)):
        assert len(sdfg_mma.compile(program, "sm_90", "emulator").report) == products


def test_factorizations_become_calls_of_cusolver_whose_verdict_is_checked():
    expand_for_call(sdfg := guests.factorized.to_sdfg(), options := Options.parse("sm_90"))
    with configured({"compiler.cuda.backend": "cuda"}):
        code = "".join(file.code for file in lower_host(sdfg, options, 0)[0].files)
    counts = [code.count(text) for text in ("cusolverDnDpotrf(", "cusolverDnDgetrs(", "positive definite", "singular")]
    assert counts == [1, 3, 1, 3]
