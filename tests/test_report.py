"""The report command, on a CPU at tiny sizes. Its times are never asserted, only that they are there."""

import argparse
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch

import shardtensor as st
from shardtensor._cli.arguments import UsageError
from shardtensor._cli.bench.measure import Job, Settings
from shardtensor._cli.report import command, memory, parity
from tests.test_bench import rows

SETTINGS = Settings(32, torch.float32, 1)


def report(options):
    arguments = [sys.executable, "-m", "shardtensor", "report", "--device", "cpu", *options.split()]
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def section(text, title):
    return rows(text.split(f"## {title}")[1].split("##")[0], "| ")[1:]


@pytest.mark.parametrize(
    ("options", "contenders"),
    [
        ("--ranks 1 --no-compile", [["PyTorch", "1"], ["shardtensor", "1"]]),
        pytest.param(
            "--ranks 2 --seconds 1500",
            [["PyTorch", "1"], ["shardtensor", "1"], ["shardtensor", "2"], ["PyTorch, compiled", "1"]],
            marks=[pytest.mark.sweep, pytest.mark.timeout(1800)],
        ),
    ],
)
def test_it_runs_to_the_end(tmp_path, options, contenders):
    text = report(f"--length 19 --long 131 --megabytes 2 --out {tmp_path / 'report.md'} {options}")
    assert (tmp_path / "report.md").read_text() in text and "ran out" not in text and "## Failures" not in text
    checks = section(text, "Checks")
    assert {status for _, status, _ in checks} == {"ok"}
    assert {"kernel", "pairformer in float32", "pairformer on 549,152 elements"} <= {check for check, _, _ in checks}
    timed, peaks = section(text, "Layers at 19 tokens"), section(text, "Peak memory")
    assert [row[:3] for row in timed] == [row[:3] for row in peaks] and len(timed) >= 6
    assert all(re.fullmatch(r"[\d.]+", cell) for row in timed for cell in row[3:])
    assert all(0.7 < float(row[-1]) < 1.4 for row in peaks)
    longest = section(text, "The longest input")
    assert [row[:2] for row in longest] == contenders and all(int(row[2]) > 19 for row in longest)


@pytest.mark.sweep
def test_at_its_time_limit_it_says_what_is_left():
    text = report("--seconds 1 --ranks 1")
    assert "The 1 seconds ran out before" in text and "the longest input of PyTorch, compiled" in text


def test_a_kernel_that_is_wrong_at_the_end_of_a_long_input_is_noticed():
    def body():
        exact = st.prepare

        def prepare(module, mesh):
            last = (torch.arange(40) < 39)[:, None]
            module.register_forward_hook(lambda _, __, out: (out[-1] if isinstance(out, tuple) else out) * last)
            return exact(module, mesh)

        with mock.patch.object(st, "prepare", prepare):
            return [finding.status for finding in parity.long_input(40, SETTINGS)]

    assert st.launch(body, 1) == [["FAILED"] * 3]


@pytest.mark.parametrize(("power", "first"), [(2, 100), (3, 100), (3, 4000), (2.4, 1500)])
def test_the_search_ends_just_under_the_limit_in_a_few_runs(power, first):
    def peak_of(job, *_):
        if job.length > 3500:
            raise torch.OutOfMemoryError
        return job.length**power + 1000 * job.length

    job, limit = Job("pairformer", first, False, "PyTorch", (1,)), 2000**power
    with mock.patch.multiple(memory, peak_of=peak_of, start=lambda _: (None, None)):
        length, peak = memory.longest_input(job, SETTINGS, limit)
    assert 0.9 * limit < peak <= limit and peak == peak_of(job._replace(length=length))


def test_what_cannot_work_is_refused_before_any_step(tmp_path, monkeypatch):
    def run(*options):
        command.add_arguments(parser := argparse.ArgumentParser())
        command.run(parser.parse_args(options))

    with pytest.raises(UsageError, match="must be a file"):
        run("--out", str(tmp_path / "absent" / "report.md"))
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    with pytest.raises(UsageError, match="without torchrun"):
        run()
