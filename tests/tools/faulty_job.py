"""A job in which one rank goes wrong.

``faulty_job.py FAULT`` is one rank of it, for torchrun. ``faulty_job.py --fork FOLDER FAULT...`` runs each fault as
three ranks with no launcher to clean up after them, as under srun, and prints their exit codes.
"""

import gc
import json
import os
import signal
import socket
import sys
import time

import torch
import torch.distributed as dist

import shardtensor as st

TIMEOUT = 6


def misbehave(fault, x):
    if fault == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    if fault == "raises":
        raise KeyError("no such feature")  # the raise
    if fault == "stalls":
        time.sleep(600)  # the stall
    if fault == "branches":
        dist.barrier()  # the other branch
    if fault == "leaves":
        sys.exit(0)
    if fault == "interrupted":
        time.sleep(1)
        os.killpg(os.getpgid(os.getppid() if "TORCHELASTIC_RUN_ID" in os.environ else 0), signal.SIGINT)
        time.sleep(600)
    if fault == "slow":
        time.sleep(TIMEOUT / 4)


def work(name):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    os.write(1, b"%d\n" % os.getpid())
    fault, culprit, *options = name.split("-")
    size = int(os.environ["WORLD_SIZE"])
    mesh = st.init_meshes(size).domain
    x = st.scatter_sample({"x": torch.ones(7, 2)}, 0, mesh, {"x": 0})["x"]
    x.sum()
    # Only now: on a loaded machine the first steps may take longer than this.
    st.init_meshes(size, timeout=TIMEOUT)
    if "remote" in options:
        st._job.watch.processes.Process.fate = lambda _: None  # as if each rank had a node of its own
    if "async" in options:
        st._collectives.transport.explain = lambda _: time.sleep(600)  # as with NCCL, whose waits raise nothing
    dist.barrier()
    if dist.get_rank() == int(culprit):
        misbehave(fault, x)
    if "raw" in options:
        dist.all_reduce(torch.ones(1))  # the raw collective
    assert x.sum().item() == 14  # the sum
    if fault == "slow" and dist.get_rank() != int(culprit):
        time.sleep(TIMEOUT + 2)


def fork_ranks(folder, names):
    """Returns in each rank, so that it ends as a script does."""
    jobs = {}
    for name in names:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            port = probe.getsockname()[1]
        pids = jobs[name] = []
        for rank in range(3):
            if pid := os.fork():
                os.setpgid(pid, pids[0] if pids else pid)
                pids.append(pid)
                continue
            for stream, suffix in ((1, "pids"), (2, "log")):
                os.dup2(os.open(f"{folder}/{name}.{suffix}", os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream)
            os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            signal.alarm(120)
            return name
        time.sleep(0.5)
    codes = {name: [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids] for name, pids in jobs.items()}
    print(json.dumps(codes))
    sys.exit(0)


if __name__ == "__main__":
    torch.set_num_threads(1)
    if sys.argv[1] == "--fork":
        sys.modules["triton"] = None  # frozen objects would make it report leaks
        import torch._dynamo  # the first op on a meta tensor imports it, which would take seconds on every rank

        gc.freeze()  # or each rank would copy all of it to collect it
        work(fork_ranks(sys.argv[2], sys.argv[3:]))
    else:
        work(sys.argv[1])
