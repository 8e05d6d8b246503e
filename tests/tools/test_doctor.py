"""The doctor on a sound machine, with planted faults, and across two nodes."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import shard_utils
from shardtensor._cli.doctor import machine
from shardtensor._cli.doctor.collectives import TRIALS
from shardtensor._cli.doctor.remedies import remedy_for
from shardtensor._cli.main import main
from tests.tools.jobs import environment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="plants faults in forked ranks")

DOCTOR = ["doctor", "--megabytes", "1"]


def assert_all_is_well(output):
    for check in ("versions", "devices", "sharded layer", "kernel"):
        assert re.search(f"^ok +{check} ", output, re.MULTILINE), output
    assert all(re.search(rf"^ok +{name} +\d+\.\d+ GB/s", output, re.MULTILINE) for name in TRIALS), output
    assert output.endswith("No check failed.\n")


def test_alone_it_starts_ranks_and_checks_everything(capfd):
    assert main([*DOCTOR, "--ranks", "3"]) == 0
    assert_all_is_well(capfd.readouterr().out)


def test_wrong_values_a_failed_kernel_and_mixed_versions_are_pinned_on_their_rank(monkeypatch, capfd):
    broadcast, check = dist.broadcast, shard_utils.check_kernels("cpu")[0]

    def corrupting(tensor, *args, **kwargs):
        broadcast(tensor, *args, **kwargs)
        tensor[-1] += dist.get_rank()

    def failing(_):
        return [check._replace(status="failed", detail="off by 3") if dist.get_rank() else check]

    monkeypatch.setattr(dist, "broadcast", corrupting)
    monkeypatch.setattr(shard_utils, "check_kernels", failing)
    monkeypatch.setattr(machine, "versions", lambda: f"torch 2.{dist.get_rank() if dist.is_initialized() else 0}")
    assert main(DOCTOR) == 1
    output = " ".join(capfd.readouterr().out.split())
    assert "warning same versions rank 0: torch 2.0 rank 1: torch 2.1 Remedy:" in output
    assert "FAILED broadcast wrong values on rank 1 Remedy:" in output
    assert "failed on rank 1: off by 3 Remedy:" in output
    assert output.endswith("2 checks failed.")


def test_a_backends_error_comes_with_its_remedy(monkeypatch, capfd):
    def fail(*_):
        raise dist.DistBackendError("NCCL error, unhandled cuda error\nLast error:\nCuda failure 1 'invalid argument'")

    monkeypatch.setattr(dist, "all_to_all_single", fail)
    assert main(DOCTOR) == 1
    assert re.search("FAILED.*invalid argument.*Remedy:.*NCCL_NVLS_ENABLE=0", capfd.readouterr().out, re.DOTALL)


@pytest.mark.parametrize(
    ("message", "remedy"),
    [
        ("Error 802: system not yet initialized", "nvidia-fabricmanager"),
        ("Error while creating shared memory segment /dev/shm/nccl-x", "--shm-size"),
        ("Duplicate GPU detected : rank 1 and rank 0", "one rank for each GPU"),
        ("Gloo connectFullMesh failed", "GLOO_SOCKET_IFNAME"),
        ("Timed out after 121 seconds waiting for clients. 1/2 clients joined.", "MASTER_ADDR"),
        ("something new", "NCCL_DEBUG=INFO"),
    ],
)
def test_known_messages_have_remedies(message, remedy):
    assert remedy in remedy_for(message)


def test_nvswitch_without_fabric_manager_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.delenv("NCCL_NVLS_ENABLE", raising=False)
    for folder in ("dev/nvidia0", "proc/driver/nvidia-nvswitch/devices/0000:05:00.0", "proc/7"):
        (tmp_path / folder).mkdir(parents=True)
    [finding] = machine.hazards(tmp_path)
    assert finding.status == "warning" and "NCCL_NVLS_ENABLE=0" in finding.remedy
    (tmp_path / "proc/7/comm").write_text("nv-fabricmanage\n")
    assert not machine.hazards(tmp_path)


#: The PID namespace ends every process in it when this script ends.
UNSHARE = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
#: Each node sees only its own loopback and one end of a cable. The second one's namespace is held by a sleeper.
TWO_NODES = """
set -e
unshare --net --uts sleep 600 & second=$!
while [ "$(readlink /proc/$second/ns/net)" = "$(readlink /proc/self/ns/net)" ]; do sleep 0.01; done
ip link add cable type veth peer name cable netns $second
node='hostname node$0; ip link set lo up; ip address add 192.0.2.1$0/24 dev cable; ip link set cable up; exec "$@"'
nsenter --target $second --net --uts sh -ec "$node" 1 {second} & job=$!
sh -ec "$node" 0 {first}
wait $job
"""


def on_two_nodes(command):
    script = TWO_NODES.format(first=shlex.join(command(0)), second=shlex.join(command(1)))
    env = environment(GLOO_SOCKET_IFNAME="cable")
    return subprocess.run([*UNSHARE, "sh", "-c", script], env=env, capture_output=True, text=True, timeout=300)


@pytest.mark.parametrize("per_node", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_under_torchrun_across_two_network_namespaces(per_node):
    if missing := [tool for tool in ("unshare", "nsenter", "ip", "hostname") if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    if (probe := on_two_nodes(lambda _: ["true"])).returncode:
        pytest.skip(f"network namespaces are not permitted here: {probe.stderr.strip()}")

    def torchrun(node):
        options = f"--nnodes=2 --node-rank={node} --nproc-per-node={per_node} --master-addr=192.0.2.10"
        return [sys.executable, "-m", "torch.distributed.run", *options.split(), "-m", "shardtensor", *DOCTOR]

    job = on_two_nodes(torchrun)
    assert job.returncode == 0, job.stderr
    assert_all_is_well(job.stdout)
    assert re.findall(r"devices +ranks? (\S+) on (\w+)", job.stdout) == [
        (["0", "0-1"][per_node - 1], "node0"),
        (["1", "2-3"][per_node - 1], "node1"),
    ]
