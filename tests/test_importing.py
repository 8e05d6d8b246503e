"""Importing the package costs a user nothing but torch."""

import json
import subprocess
import sys

import pytest

from shardtensor.testing import RankPool

OPTIONAL = (
    "transformers gemmi matplotlib tqdm triton natten cuequivariance_torch cuequivariance_ops_torch cloudpickle scipy "
    "tensordict einops boltz openfold3 protenix lightning pytorch_lightning safetensors pytest"
)
REPORT = """
import json, os, sys, threading
import torch, torch.distributed.tensor
modules, variables = set(sys.modules), dict(os.environ)
import shardtensor, shardtensor._cli.main, shardtensor.extension, shardtensor.testing, shard_utils
print(json.dumps({
    "new": sorted({name.partition(".")[0] for name in set(sys.modules) - modules}),
    "started": [torch.distributed.is_initialized(), torch.cuda.is_initialized(), threading.active_count() > 1],
    "same variables": variables == dict(os.environ),
}))
"""


def test_importing_starts_nothing_and_imports_no_optional_library():
    report = json.loads(subprocess.run([sys.executable, "-c", REPORT], stdout=subprocess.PIPE, timeout=120).stdout)
    assert "shardtensor" in report["new"] and not set(report["new"]) & set(OPTIONAL.split())
    assert not any(report["started"]) and report["same variables"]


def test_a_rank_pool_without_its_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cloudpickle", None)
    with pytest.raises(ImportError, match=r"pip install .*\[test\]"):
        RankPool(1).run(print, (1,))
