"""Whatever one rank does, the job ends, and says why first."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import shardtensor as st
from shardtensor._base.sites import Site
from shardtensor._collectives import transport
from shardtensor._job.watch.statements import FINISHED, RUNNING, Statement, Wait
from shardtensor._job.watch.verdicts import DEAD, judge
from tests.samples import assert_works, scattered
from tests.tools.jobs import environment, marked, running, torchrun

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")

JOB = Path(__file__).with_name("faulty_job.py")


def at(comment):
    return rf"at \S+{marked(comment, JOB)} in"


#: FAULT-RANK-OPTIONS -> how the job's output begins.
CAUSES = {
    "killed-1": rf"Rank 1 has died\n  ranks 0, 2: waiting in sum {at('the sum')}",
    "killed-1-remote": rf"Rank 1 has not answered\n  ranks 0, 2: waiting in sum {at('the sum')}",
    "stopped-1": rf"Rank 1 has been stopped by a signal\n  ranks 0, 2: waiting in sum {at('the sum')}",
    "stopped-0": rf"Rank 0 has been stopped by a signal\n  rank .: waiting in sum {at('the sum')}",
    "stalls-0-raw": rf"Rank 0 has stalled {at('the stall')}.*\n.* waiting in all_reduce {at('the raw collective')}",
    "stalls-2-async": rf"Rank 2 has stalled {at('the stall')}.*\n  ranks 0-1: waiting in sum {at('the sum')}",
    "branches-1": rf"The ranks have taken different branches\n  rank 1: barrier {at('the other branch')}.*\n"
    rf"  ranks 0, 2: sum {at('the sum')}",
    "leaves-0": rf"Rank 0 finished without joining a collective\n  rank .: waiting in sum {at('the sum')}",
    "interrupted-1": r"Rank . was interrupted at \S+faulty_job.py",
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Each job's exit codes and output. They mostly wait, so they run side by side."""
    folder, names = tmp_path_factory.mktemp("faults"), [*CAUSES, "raises-1", "slow-0"]
    command = [sys.executable, JOB, "--fork", folder, *names]
    codes = json.loads(subprocess.run(command, env=environment(), stdout=subprocess.PIPE, timeout=300).stdout)
    return {name: (codes[name], (folder / f"{name}.log").read_text()) for name in names}


@pytest.mark.parametrize("name", CAUSES)
def test_with_no_launcher_every_rank_ends_and_the_cause_comes_first(jobs, name):
    codes, output = jobs[name]
    assert re.match(f"shardtensor: error: {CAUSES[name]}", output), output
    assert -14 not in codes, "a rank was still there when its alarm rang"
    assert all(codes[1:] if name == "leaves-0" else codes)


def test_an_error_is_printed_first_and_the_other_ranks_repeat_it(jobs):
    codes, output = jobs["raises-1"]
    assert codes == [1, 1, 1]
    assert output.startswith("[rank1]: Traceback")
    assert (
        len(re.findall(rf"shardtensor: error: Rank 1 raised KeyError {at('the raise')}.*no such feature", output)) == 2
    )


def test_a_slow_rank_and_ranks_that_outlive_the_first_are_no_fault(jobs):
    assert jobs["slow-0"] == ([0, 0, 0], "")


@pytest.mark.parametrize(
    "name", ["interrupted-1", *(pytest.param(name, marks=pytest.mark.sweep) for name in ("stopped-1", "stalls-0-raw"))]
)
def test_under_torchrun_no_process_is_left(name):
    job = subprocess.run(
        [*torchrun(2), JOB, name],
        env=environment(),
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=200,
    )
    assert job.returncode
    assert len(job.stdout.split()) == 2 and not any(map(running, job.stdout.split()))
    first = next(line for line in job.stderr.splitlines() if re.search("error|Traceback", line))
    assert re.match("shardtensor: error: " + CAUSES[name].partition(r"\n")[0], first), job.stderr


def test_launch_raises_the_verdict():
    def work():
        st.init_meshes(2, timeout=2)
        if dist.get_rank():
            time.sleep(600)  # asleep
        dist.barrier()

    with pytest.raises(st.RankError, match=rf"^Rank 1 has stalled at \S+{marked('asleep')} in work\n  rank 0: waiting"):
        st.launch(work, 2)


def test_ranks_of_other_domains_are_not_blamed():
    site = Site("sum", "model.py", 3, "forward")
    statements = {
        0: Statement(FINISHED, "", 0, None, {}),
        1: Statement(RUNNING, "loader.py:9 in read", 0, None, {}),
        3: Statement(RUNNING, "", 0, Wait("gloo:2", 8, [3, 4], site), {"gloo:2": {7: site, 8: site}}),
        4: Statement(RUNNING, "model.py:2 in forward", 0, None, {"gloo:2": {7: site}}),
    }
    assert judge(statements, {2: DEAD}).startswith("Rank 4 has stalled at model.py:2 in forward\n  rank 3: waiting")


@pytest.mark.parametrize("timeout", [0, -1, "soon", float("inf"), float("nan")])
def test_a_bad_timeout_is_refused_before_anything_starts(timeout):
    with pytest.raises(ValueError, match="timeout must be a positive number of seconds"):
        st.init_meshes(1, timeout=timeout)
    assert not dist.is_initialized()


def test_the_environment_sets_the_timeout_of_every_group_and_debug_mode(monkeypatch):
    def work():
        meshes = st.init_meshes((2, 1))
        groups = [dist.group.WORLD, meshes.domain.get_group(0), meshes.data.get_group()]
        seconds = {group._get_backend(meshes.device).options._timeout.total_seconds() for group in groups}
        return seconds, transport.compares_signatures

    monkeypatch.setenv("SHARDTENSOR_TIMEOUT", "4321")
    monkeypatch.setenv("SHARDTENSOR_DEBUG", "1")
    assert st.launch(work, 2) == [({4321}, True)] * 2


def in_debug_mode(ranks, body):
    """The error that ``body`` raises, which must be the same on every rank and leave the mesh usable."""

    def run(mesh):
        transport.compares_signatures = True
        try:
            with pytest.raises(st.ShardingError) as error:
                body(mesh)
            assert_works(mesh)
        finally:
            transport.compares_signatures = False
        return str(error.value)

    [message] = set(ranks.run(run, (2, 2)))
    return message


def test_debug_mode_catches_branches_whose_collectives_would_fit_together(ranks):
    def body(mesh):
        x, y = scattered(mesh, 1, 5, 5), scattered(mesh, 1, 5, 5)
        if dist.get_rank() == 2:
            x.sum()  # one branch
        else:
            y.sum()  # another branch

    lines = rf"  rank 2: sum at \S+{marked('one branch')} .*\n  ranks 0-1, 3: sum at \S+{marked('another branch')}"
    assert re.match(f"The ranks have taken different branches\n{lines}", in_debug_mode(ranks, body))


def test_debug_mode_catches_sizes_that_differ(ranks):
    def body(mesh):
        scattered(mesh, 1, 5, 5).sum(dtype=torch.float64 if dist.get_rank() == 1 else torch.float32)

    assert in_debug_mode(ranks, body).startswith("Rank 0 would send 4 bytes to rank 1, which expects 8")


def test_debug_mode_lets_a_training_step_and_rank_specific_calls_of_the_library_pass(ranks):
    def body(mesh):
        layer = st.prepare(torch.nn.Linear(3, 3), mesh)
        if dist.get_rank() == 0:
            x = st.scatter_sample({"x": torch.ones(1, 5, 5, 3)}, 0, mesh, {"x": (1, 2)})["x"]
        else:
            x = st.scatter_sample(None, 0, mesh, {"x": (1, 2)})["x"]
        with st.domain_parallel(mesh):
            torch.einsum("bikd,bjkd->bijd", layer(x), x).sum().backward()
        raise st.ShardingError(f"reached the end with {layer.bias.grad.tolist()}")

    assert in_debug_mode(ranks, body) == "reached the end with [125.0, 125.0, 125.0]"


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.sweep)])
def test_debug_mode_and_traces_see_the_collectives_of_compiled_code(ranks, backend):
    def body(mesh):
        x = scattered(mesh, 1, 5, 5)
        total = torch.compile(lambda x: x.sin().sum(), backend=backend, fullgraph=True)
        with st.trace() as report:
            results = [total(x).item() for _ in range(2)]
        assert results == pytest.approx([x.full_tensor().sin().sum().item()] * 2, abs=1e-5)
        raise st.ShardingError(f"sent {report.sent}")

    assert in_debug_mode(ranks, body) == "sent 24"
