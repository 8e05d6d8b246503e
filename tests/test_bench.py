"""The bench command. Its times are never asserted, only that they are there."""

import argparse
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from torch.autograd.profiler import profile

from shardtensor._cli.arguments import UsageError
from shardtensor._cli.bench import command
from shardtensor._cli.bench.measure import Job, Rates, Result, Settings, operations
from shardtensor._cli.bench.report import Report
from shardtensor._cli.bench.workloads import WORKLOADS
from shardtensor._torch.profiling import bytes_given_to_collectives
from tests.meter import meter
from tests.samples import scattered


def parsed(*options):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return parser.parse_args(options)


def rows(text, start):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if line.startswith(start)]


def test_one_run_gives_the_tables_and_the_plots(tmp_path):
    options = "--device cpu --mesh 2 --length 11 --width 32 --repeats 1 --no-compile --out"
    done = subprocess.run(
        [sys.executable, "-m", "shardtensor", "bench", *options.split(), tmp_path / "new"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    text = (tmp_path / "new" / "bench.md").read_text()
    assert text in done.stdout and (tmp_path / "new" / "scaling.png").read_bytes().startswith(b"\x89PNG")
    layers = rows(text.split("## Layers at 11 tokens")[1].split("##")[0], "| ")[1:]
    ops = rows(text.split("## Overhead")[1].split("##")[0], "| ")[1:]
    assert [row[0] for row in layers + ops] == [name for name in command.DEFAULTS for _ in ("forward", "backward")]
    assert all(re.fullmatch(r"[\d.]+", cell) for row in layers + ops for cell in row[3:])
    # It cannot cut an odd length, which the report must survive.
    assert ["triangle_multiplication", "DTensor"] in [row[:2] for row in rows(text.split("## Failures")[1], "| ")]


def test_ratios_floors_and_wrong_answers():
    ours = Job("pairformer", 8, False, "shardtensor", (2, 2))
    results = {
        ours._replace(contender="PyTorch", mesh=(1,)): Result(0.6, 8 * 2**20, 0, 5.0),
        ours: Result(0.2, 3 * 2**20, 2**20, 5.0),
        ours._replace(contender="DTensor"): Result(0.5, 6 * 2**20, 4 * 2**20, 5.0),
        ours._replace(contender="PhysicsNeMo"): Result(0.1, 1, 1, 6.0),
    }
    for link, distance in ((2**30, "4.00"), (10 * 2**20, "2.00")):
        text = Report(results, {(2, 2): Rates(1e9, link)}, {ours: 2 * 10**8}).markdown()
        assert [row[1:] for row in rows(text, "| pairformer")] == [
            ["forward", "2x2", "200", "3.00", distance, "3.00", "1.50", "1.00"],
            ["forward", "2x2", "DTensor", "500", "6.00", "4.00", "2.50", "2.00", "4.00"],
            ["PhysicsNeMo", "2x2", "Its answer is wrong."],
        ]


def test_operations_are_those_of_the_unsharded_layer():
    job, settings = Job("triangle_multiplication", 10, False, "shardtensor", (2,)), Settings(32, torch.float32, 1)
    forward = 2 * (10**3 * 32 + 10**2 * 6 * 32**2)
    assert [operations(job._replace(backward=each), settings) for each in (False, True)] == [forward, 3 * forward]


def test_ranks_that_die_cost_only_their_own_job():
    def launch(function, _):
        (jobs, _) = function.args
        if any(job.length == 3 for job in jobs):
            raise ChildProcessError("Rank 0 was killed")
        return [[Result(job.length) for job in jobs]]

    jobs = [Job("add", length, False, "PyTorch", (1,)) for length in (1, 2, 3, 4)]
    with mock.patch.object(command, "launch", launch):
        results = command.results_of(jobs, Settings(32, torch.float32, 1))
    assert [each.seconds or each.failure for each in results.values()] == [
        1,
        2,
        "ChildProcessError: Rank 0 was killed",
        4,
    ]


def test_the_count_of_bytes_for_gpus_agrees_with_the_sockets(ranks):
    def body(mesh):
        a = scattered(mesh, 1, 96, 96, 24)
        with meter() as reading:
            torch.einsum("bikc,bjkc->bijc", a, a)
            torch.distributed.barrier(mesh.get_group())
        with profile(record_shapes=True, use_kineto=True) as profiler:
            torch.einsum("bikc,bjkc->bijc", a, a)
        return bytes_given_to_collectives(profiler) / reading.sent

    assert ranks.run(body, (3,)) == pytest.approx([1] * 3, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--mesh", "2x0"], "ROWSxCOLS"),
        (["--length", "-3"], "whole number"),
        (["--width", "48"], "multiple of 32"),
        (["triangel"], f"matches none of: {next(iter(WORKLOADS))}"),
    ],
)
def test_bad_options_are_named(options, message, capsys):
    with pytest.raises(SystemExit):
        parsed(*options)
    assert message in capsys.readouterr().err


def test_what_cannot_work_is_refused_before_any_measuring(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    refusals = {
        ("--out", str(tmp_path / "file")): "a folder",
        ("--device", "cuda"): "no GPU",
        ("--mesh", "3"): "4 ranks",
    }
    for options, message in refusals.items():
        with pytest.raises(UsageError, match=message):
            command.run(parsed(*options))
