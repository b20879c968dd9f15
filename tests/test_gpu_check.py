"""`make gpu-check`, rehearsed on the emulator."""

import json
import signal
import subprocess
import sys

from benchmarks.gpu_check import ROOT, correctness, schedule
from benchmarks.gpu_check.__main__ import CUT_OFF, FAILED
from benchmarks.gpu_check.schedule import PARTS, Job


def command(out, *arguments):
    return [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--out", out, "--commit", "abc", *arguments]


def results_in(out):
    return [json.loads(line) for line in (out / "results.jsonl").read_text().splitlines()]


def test_every_part_rehearses(tmp_path):
    only = ["--only", "specialized", "pipelined", "mm", "bf16_RR", "fused_chain_f64", "512x512x512", "all"]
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
