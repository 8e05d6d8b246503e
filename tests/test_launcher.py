"""launch: results, errors, and that no rank outlives its parent."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

from shardtensor import launch
from shardtensor._job import launcher
from tests.tools.jobs import running

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks, and reads /proc")


@pytest.fixture(autouse=True)
def no_stray_ranks():
    before = set(multiprocessing.active_children())
    yield
    assert set(multiprocessing.active_children()) <= before


def test_a_closure_runs_on_every_rank_and_its_tensors_outlive_them():
    size = 300_000  # more than a pipe holds

    def work():
        total = torch.full((size,), float(dist.get_rank()))
        dist.all_reduce(total)
        return {"rank": dist.get_rank(), "total": total}

    results = launch(work, 3)
    assert [result["rank"] for result in results] == [0, 1, 2]
    assert all(torch.equal(result["total"], torch.full((size,), 3.0)) for result in results)


@pytest.mark.timeout(60)
def test_ranks_share_the_threads_of_a_parent_that_has_used_them():
    def work():
        x = torch.ones(1000, 1000, requires_grad=True)
        (x @ x).sin().sum().backward()
        return torch.get_num_threads()

    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    try:
        work()
        assert launch(work, 2) == [2, 2]
    finally:
        torch.set_num_threads(threads)


def test_the_first_error_is_raised_with_its_type_rank_and_traceback():
    def fail_while_the_others_wait():
        if dist.get_rank() == 2:
            raise KeyError("pair")
        dist.barrier()

    with pytest.raises(KeyError, match="pair") as error:
        launch(fail_while_the_others_wait, 3)
    [note] = error.value.__notes__
    assert note.startswith("Raised on rank 2:")
    assert "in fail_while_the_others_wait" in note


@pytest.mark.parametrize(
    ("work", "kind", "message"),
    [
        (lambda: sys.exit(3), RuntimeError, "SystemExit: 3"),
        (lambda: os._exit(4), ChildProcessError, "Rank 1 exited with code 4"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), ChildProcessError, "Rank 1 was ended by signal 9"),
        (threading.Lock, TypeError, "cannot pickle"),
    ],
)
def test_a_rank_that_cannot_return_is_named_instead_of_its_waiting_peer(work, kind, message):
    with pytest.raises(kind, match=message):
        launch(lambda: work() if dist.get_rank() == 1 else dist.barrier(), 2)


def test_an_error_that_does_not_survive_pickling_keeps_its_text():
    class Awkward(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} and {second}")

    def work():
        raise Awkward("this", "that")

    with pytest.raises(RuntimeError, match="Awkward: this and that"):
        launch(work, 1)


@pytest.mark.timeout(60)
def test_waiting_for_a_rank_that_has_returned_is_an_error_and_not_a_hang(monkeypatch):
    monkeypatch.setattr(launcher, "_LINGER_SECONDS", 0.5)
    with pytest.raises(RuntimeError, match="Raised on rank 1"):
        launch(lambda: dist.barrier() if dist.get_rank() else None, 2)


@pytest.mark.parametrize("ranks", [0, -1, 1.5, "2", True])
def test_a_bad_number_of_ranks_is_refused(ranks):
    with pytest.raises(ValueError, match="ranks must be a whole number"):
        launch(dist.get_rank, ranks)


def test_more_ranks_than_gpus_are_refused(monkeypatch):
    monkeypatch.setattr(launcher, "_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    with pytest.raises(ValueError, match="3 ranks need 3 cuda devices, but this machine shows 2"):
        launch(dist.get_rank, 3)


WITH_A_GROUP_OF_ITS_OWN = """
import sys, torch, torch.distributed as dist, shardtensor as st
{setup}
def work():
    return torch.tensor([dist.get_rank(), dist.get_world_size()])

if __name__ == "__main__":
    st.init_meshes(1)  # which rules out forking, as a GPU does
    print([result.tolist() for result in st.launch(work, 2)])
"""
NO_CLOUDPICKLE = "sys.modules['cloudpickle'] = None"


def python(*args):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, timeout=120)


def test_new_interpreters_run_a_function_of_the_script(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(WITH_A_GROUP_OF_ITS_OWN.format(setup=NO_CLOUDPICKLE))
    assert python(script).stdout == "[[0, 2], [1, 2]]\n"


@pytest.mark.sweep
def test_new_interpreters_run_a_function_with_no_source_file_or_say_what_is_missing():
    assert "pip install cloudpickle" in python("-c", WITH_A_GROUP_OF_ITS_OWN.format(setup=NO_CLOUDPICKLE)).stderr
    pytest.importorskip("cloudpickle")
    assert python("-c", WITH_A_GROUP_OF_ITS_OWN.format(setup="")).stdout == "[[0, 2], [1, 2]]\n"


STUCK = """
import os, signal, time, torch.distributed as dist, shardtensor as st
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored

def work():
    os.write(1, b"%d\\n" % os.getpid())
    dist.barrier() if dist.get_rank() else time.sleep(120)

st.launch(work, 2)
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_ranks_end_with_their_parent_even_inside_a_collective(tmp_path, number):
    env = {**os.environ, "TMPDIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen([sys.executable, "-c", STUCK], stdout=subprocess.PIPE, env=env) as parent:
        ranks = [int(parent.stdout.readline()) for _ in range(2)]
        assert all(map(running, ranks))
        parent.send_signal(number)
        assert parent.wait(20) == -number
    deadline = time.monotonic() + 10
    while any(map(running, ranks)) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not any(map(running, ranks))
    assert not list(tmp_path.glob("shardtensor-*"))
