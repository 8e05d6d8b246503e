"""init_meshes under each way of starting a job. Every process group stays on loopback."""

import json
import os
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.distributed as dist

from shardtensor import init_meshes, launch, scatter_sample
from shardtensor._job import startup
from shardtensor._job.hosts import group_by_node
from tests.tools.jobs import free_port

REPORT = """
import json, sys, torch, torch.distributed as dist, shardtensor as st
meshes = st.init_meshes(int(sys.argv[1]))
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total, group=meshes.domain.get_group())
sys.stdout.write(json.dumps([dist.get_rank(), meshes.domain.mesh.tolist(), int(total)]) + "\\n")
"""


@pytest.fixture(autouse=True)
def outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("SLURM_", "MASTER_")) or name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", startup._loopback())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def reports(*jobs):
    """What the processes print, in rank order. Each job is a command and its extra variables."""
    processes = [subprocess.Popen(args, env={**os.environ, **env}, stdout=subprocess.PIPE) for args, env in jobs]
    try:
        lines = [line for process in processes for line in process.communicate(timeout=120)[0].splitlines()]
    finally:
        for process in processes:
            process.terminate()
    assert [process.returncode for process in processes] == [0] * len(jobs)
    return sorted(map(json.loads, lines))


def layout(domain_size):
    meshes = init_meshes(domain_size)
    assert meshes.domain._get_root_mesh() is meshes.data._get_root_mesh()
    assert meshes.device.type == meshes.domain.device_type
    return meshes.domain.mesh_dim_names, meshes.domain.mesh.tolist(), meshes.data.mesh.tolist()


@pytest.mark.parametrize(
    ("domain_size", "axes", "domain", "data"),
    [
        (1, ("row",), [5], [0, 1, 2, 3, 4, 5]),
        (2, ("row",), [4, 5], [1, 3, 5]),
        (3, ("row",), [3, 4, 5], [2, 5]),
        (6, ("row", "col"), [[0, 1, 2], [3, 4, 5]], [5]),
        ((3, 2), ("row", "col"), [[0, 1], [2, 3], [4, 5]], [5]),
        ((1, 3), ("row", "col"), [[3, 4, 5]], [2, 5]),
    ],
)
def test_domains_are_consecutive_ranks(domain_size, axes, domain, data):
    assert launch(partial(layout, domain_size), 6)[5] == (axes, domain, data)


@pytest.mark.parametrize(("size", "shape"), [(4, (2, 2)), (7, (7,)), (8, (2, 4)), (9, (3, 3)), (12, (3, 4))])
def test_a_number_gives_the_most_nearly_square_mesh(size, shape):
    assert startup._domain_shape(size, world=2 * size) == shape


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("nodes", "size", "domains"),
    [
        ("aabb", 2, [[0, 1], [2, 3]]),
        ("abababab", 2, [[0, 2], [1, 3], [4, 6], [5, 7]]),
        ("abcdabcd", 4, [[0, 1, 4, 5], [2, 3, 6, 7]]),
        ("aabbccdd", 4, [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_domains_span_as_few_nodes_as_they_can(nodes, size, domains):
    assert group_by_node(nodes, size) == domains


def test_a_domain_that_could_fit_in_a_node_but_does_not_is_warned_of():
    with pytest.warns(UserWarning, match="Nodes have 3 ranks"):
        assert group_by_node("aaabbb", 2) == [[0, 1], [2, 3], [4, 5]]


def test_ranks_dealt_round_the_nodes_get_working_domains_within_them(monkeypatch):
    def work():
        meshes = init_meshes((1, 2))
        x = torch.arange(5.0) * meshes.data.get_local_rank()
        total = scatter_sample({"x": x}, int(meshes.domain.mesh[0, 0]), meshes.domain, {"x": 0})["x"].sum().item()
        return meshes.domain.mesh.tolist(), total

    monkeypatch.setattr(startup.socket, "gethostname", lambda: f"node{dist.get_rank() % 2}")
    assert launch(work, 4) == [([[0, 2]], 0), ([[1, 3]], 10)] * 2


def sum_over_own_domain():
    ranks = init_meshes(4).domain.mesh.flatten().tolist()
    [group] = [g for g in dist.distributed_c10d._world.pg_map if dist.get_process_group_ranks(g) == ranks]
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total, group=group)
    return int(total)


def test_each_two_dimensional_domain_has_a_group_of_its_own():
    assert launch(sum_over_own_domain, 8) == [6] * 4 + [22] * 4


def refusals_then_success():
    messages = []
    for size in (0, -2, 3, 8, 2.0, "2", True, None, (2, 3), (-2, -2), (2,), (1, 2, 2)):
        with pytest.raises(ValueError, match="Valid sizes: 1, 2, 4,") as error:
            init_meshes(size)
        messages.append(str(error.value))
    return messages, init_meshes(4).domain.shape


def test_a_bad_size_lists_the_valid_ones_on_every_rank():
    results = launch(refusals_then_success, 4)
    assert results == [results[0]] * 4
    assert results[0][1] == (2, 2)


def test_alone_even_in_a_batch_script_that_holds_many_tasks():
    batch = {"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "8", "SLURM_LOCALID": "0"}
    command = [sys.executable, "-c", REPORT, "1"]
    assert reports((command, {}), (command, batch)) == [[0, [0], 1]] * 2


def test_under_torchrun(tmp_path):
    script = tmp_path / "report.py"
    script.write_text(REPORT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    agent_under_srun = {"SLURM_STEP_ID": "0", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
    job = ([*torchrun, f"--master-port={free_port()}", str(script), "2"], agent_under_srun)
    assert reports(job) == [[0, [0, 1], 3], [1, [0, 1], 3]]


def test_under_srun():
    step = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "2"}
    step |= {"SLURM_STEP_NODELIST": "127.0.0.[1-2]", "MASTER_PORT": free_port()}
    command = [sys.executable, "-c", REPORT, "2"]
    tasks = [(command, {**step, "SLURM_PROCID": rank, "SLURM_LOCALID": rank}) for rank in "01"]
    assert reports(*tasks) == [[0, [0, 1], 3], [1, [0, 1], 3]]


@pytest.mark.parametrize(
    ("nodes", "host"),
    [("gpu7", "gpu7"), ("a1,b[2-3]", "a1"), ("gpu[03-05,09],big1", "gpu03"), ("r[1-2]n[08,11]-ib", "r1n08-ib")],
)
def test_slurm_ranks_meet_on_the_first_node_at_a_port_of_their_step(monkeypatch, nodes, host):
    monkeypatch.setenv("SLURM_STEP_NODELIST", nodes)
    addresses = set()
    for job, step in (("41", "0"), ("41", "1"), ("42", "0")):
        monkeypatch.setenv("SLURM_JOB_ID", job)
        monkeypatch.setenv("SLURM_STEP_ID", step)
        addresses.add(startup._slurm_address())
    assert len(addresses) == 3
    assert {address.rpartition(":")[0] for address in addresses} == {f"tcp://{host}"}


def test_a_failed_eager_start_falls_back_to_a_lazy_one(monkeypatch):
    attempts = []

    def init_process_group(backend, device_id, **_):
        attempts.append((backend, device_id))
        if device_id is not None:
            raise dist.DistBackendError("unhandled system error")

    monkeypatch.setattr(dist, "init_process_group", init_process_group)
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    gpu, environment = torch.device("cuda", 1), dict(os.environ)
    with pytest.warns(UserWarning, match="unhandled system error"):
        startup._start_group(dist.HashStore(), startup._Job(), gpu)
    assert attempts == [("nccl", gpu), ("nccl", None)]
    assert dict(os.environ) == environment


def test_each_local_rank_claims_its_own_gpu(monkeypatch):
    claimed = []
    monkeypatch.setattr(startup, "_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(dist, "is_initialized", lambda: False)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 2)
    monkeypatch.setattr(torch.accelerator, "set_device_index", claimed.append)
    assert startup._claim_device(startup._Job(rank=5, size=8, local_rank=1)) == torch.device("cuda", 1)
    assert claimed == [1]
    with pytest.raises(ValueError, match="this node shows 2"):
        startup._claim_device(startup._Job(rank=2, size=8, local_rank=2))
