"""Load ESMFold2, or build the small random one that stands in for it."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch

from shardtensor._cli.fold.errors import INSTALL, FoldError

DEFAULT_WEIGHTS = "biohub/ESMFold2-hf"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
DEMO_NOTICE = "DEMO MODEL with random weights: the coordinates and confidences mean nothing."


def check_weights(weights: str | None) -> None:
    """Fail on a wrong name, folder or layout, for the price of reading its configuration."""
    try:
        from transformers import EsmFold2Config, EsmFold2Model  # noqa: F401 - forked ranks inherit the import
    except ImportError as error:
        raise FoldError(f"Cannot import ESMFold2 ({error}). In a clone of shardtensor, run: {INSTALL}") from None
    if weights is None:
        return
    path = Path(weights)
    # Hub names have the form owner/model; do not ask the Hub for what can only be a path.
    is_path = path.exists() or path.is_absolute() or weights.startswith((".", "~")) or len(path.parts) != 2
    if is_path and not (path / "config.json").is_file():
        raise FoldError(f"--weights {weights} is not a folder with a config.json, as save_pretrained writes.")
    with _loading(weights):
        settings, _ = EsmFold2Config.get_config_dict(weights)
    if (kind := settings.get("model_type")) != EsmFold2Config.model_type:
        raise FoldError(f"{weights} holds a model of type {kind!r}, not ESMFold2.")
    with _loading(weights):
        # Biohub's own code keeps the language model in a checkpoint of its own, and calls its layers blocks.
        trunk = (name for name in _tensor_names(weights) if not name.startswith("esmc."))
        is_biohubs = not settings.get("esmc_config") or any(".blocks." in name for name in trunk)
    if is_biohubs:
        raise FoldError(
            f"{weights} is in the layout of Biohub's own code, which transformers cannot load. "
            f"Use weights that were converted for transformers, such as {DEFAULT_WEIGHTS}."
        )


def _tensor_names(weights: str) -> list[str]:
    """Those that can be known without reading or downloading any tensor."""
    from safetensors import safe_open
    from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, cached_file

    if (single := Path(weights, SAFE_WEIGHTS_NAME)).is_file():
        with safe_open(single, "pt") as file:
            return list(file.keys())
    with suppress(OSError):  # There is no index.
        if index := cached_file(weights, SAFE_WEIGHTS_INDEX_NAME):
            return list(json.loads(Path(index).read_bytes())["weight_map"])
    return []


def load_model(weights: str | None, dtype: torch.dtype, device: torch.device) -> Any:
    """An ``EsmFold2Model`` in eval mode; the demo model if ``weights`` is ``None``."""
    from transformers import EsmFold2Model

    source = {}
    if weights is None:
        # Through from_pretrained too, which knows the layers that must stay in fp32.
        demo = demo_model()
        source = {"config": demo.config, "state_dict": demo.state_dict()}
    with _loading(weights or "the demo model"):
        model, report = EsmFold2Model.from_pretrained(weights, dtype=dtype, output_loading_info=True, **source)
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers, and the structure would be silently wrong.
        raise FoldError(f"{weights} lacks {len(missing)} of the model's tensors, such as {missing[0]}.")
    return model.to(device).eval()


def weightless_model(weights: str | None, dtype: torch.dtype) -> Any:
    """The model as ``load_model`` gives it, but on the meta device. Only its configuration is read."""
    from transformers import EsmFold2Config, EsmFold2Model

    with _loading(weights or "the demo model"):
        config = EsmFold2Config.from_pretrained(weights) if weights else demo_model().config
        with torch.device("meta"):
            model = EsmFold2Model(config)
    for name, weight in model.named_parameters():
        if not any(part in name for part in model._keep_in_fp32_modules_strict):
            weight.data = weight.data.to(dtype)
    return model.eval()


def without_chunks(model: Any) -> Any:
    """Turn off the model's loops over rows. Streaming bounds the memory without them, and they cost the host time."""
    for module in model.modules():
        if hasattr(module, "chunk_size"):
            module.chunk_size = None
    return model


@contextmanager
def _loading(weights: str) -> Iterator[None]:
    """Turn the many errors of the Hub, JSON and safetensors readers into one, and keep each rank's chatter down."""
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    if Path(weights).is_dir() or "/" not in weights:  # a download's progress is worth seeing
        logging.disable_progress_bar()
    try:
        yield
    except Exception as error:
        advice = "" if Path(weights).is_dir() else " With no network, pass --weights FOLDER, or try --demo."
        cause = " ".join(str(error).split()).rstrip(".")
        raise FoldError(f"Cannot load {weights}: {cause}.{advice}") from None
    finally:
        logging.set_verbosity(verbosity)


def demo_model() -> Any:
    """Every stage of ESMFold2, shallow and narrow, but with pair tensors that dominate memory as in the real one."""
    from transformers import EsmFold2Config, EsmFold2Model

    single, pair = 32, 64
    block = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    atoms = {**block, "output_dim": single, "num_uid_rope_pairs": 2}
    config = EsmFold2Config(
        hidden_size=single,
        single_inputs_size=single + 2 * 33 + 1,  # with the residue type, its profile and the deletion mean
        pairwise_hidden_size=pair,
        pair_transition_intermediate_size=2 * pair,
        num_loops=1,
        folding_trunk_num_hidden_layers=2,
        parcae_num_coda_layers=1,
        esmc_config={**block, "model_type": "esmc"},
        lm_encoder={"num_hidden_layers": 1},
        msa_encoder={**block, "outer_hidden_size": 8, "head_dim": 8},
        atom_encoder=atoms,
        structure_head={
            "num_distogram_bins": 16,
            "num_diffusion_samples": 2,
            "inference_num_steps": 8,
            "diffusion_module": {**block, "fourier_dim": 16, "pair_intermediate_size": pair, "atom_encoder": atoms},
        },
        confidence_head={"num_hidden_layers": 1, "num_pae_bins": 16, "num_pde_bins": 16, "distogram_bins": 16},
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(0)
        model = EsmFold2Model(config)
        # The stock initialisation zeroes output projections, which would hide any error in the layers before them.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(std=parameter.shape[-1] ** -0.5)
    return model.eval()
