"""Running a package's command alone and sharded, and comparing all the files that the two runs write."""

import re
import sys
from importlib import metadata

import numpy as np
import torch

import shardtensor as st
from shardtensor._base.trees import named_tensors
from shardtensor._cli.main import main

_NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")
#: They hold times, names made from the time, or the choice of kernels.
_VARYING = ("timing.json", "model_config.json", "experiment_config.json", "inference_query_set.json")


def run_alone(words):
    def command():
        sys.argv = words
        (script,) = metadata.entry_points(group="console_scripts", name=words[0])
        script.load()(standalone_mode=False)

    st.launch(command, 1)


def assert_same_as_alone(words, folder, ranks=3, tolerance=2e-3, with_kernels=None):
    """``words`` lack only the output folder. Returns the names of the files.

    ``with_kernels(words)`` gives the sharded run's command line, with the kernels that need a GPU left on.
    """
    words = [*words, str(out := folder / "out")]
    run_alone(words)
    expected = out.rename(folder / "alone")
    words = with_kernels(words) if with_kernels else words
    assert main(["run", "--ranks", str(ranks), "--serial-rng", *words]) == 0
    return assert_same_files(out, expected, tolerance)


def assert_same_files(actual, expected, tolerance):
    got, want = ({_name(path, root): path for path in root.rglob("*") if path.is_file()} for root in (actual, expected))
    assert got.keys() == want.keys()
    for name, path in want.items():
        if path.name not in _VARYING and path.suffix != ".pkl":
            ours, theirs = _contents(got[name]), _contents(path)
            assert ours.keys() == theirs.keys(), name
            for key, value in theirs.items():
                _assert_close(ours[key], value, tolerance, f"{name}: {key}")
    return {path.name for path in want.values()}


def _name(path, root):
    return re.sub(r"msas/[^/]+", "msas/run", str(path.relative_to(root)))


def _contents(path):
    if path.suffix == ".npz":
        arrays = np.load(path, allow_pickle=True)
        fields = ((key, arrays[key], field) for key in arrays for field in arrays[key].dtype.names or [None])
        return {(key, field): array[field] if field else array for key, array, field in fields}
    if path.suffix == ".pt":
        return {key: x.float().numpy() for key, x in named_tensors(torch.load(path, weights_only=False)).items()}
    text = re.sub(r"\d{4}-\d\d-\d\d[ \d:.]*", "", path.read_text())
    return {"words": np.array(_NUMBER.sub("#", text).split()), "numbers": np.array(_NUMBER.findall(text), float)}


def _assert_close(actual, expected, tolerance, place):
    if expected.dtype.kind == "f" and expected.size:
        assert np.isfinite(expected).all(), place
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max(), err_msg=place)
    elif expected.dtype.kind != "O":
        np.testing.assert_array_equal(actual, expected, err_msg=place)
