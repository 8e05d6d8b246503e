"""Where ``--offload-lm``, ``--shard-lm`` and ``--dtype`` leave the model's tensors."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import shardtensor as st
from shardtensor._cli.fold.model import check_weights, load_model
from shardtensor._cli.fold.placement import place
from shardtensor._cli.fold.run import fold_sharded
from shardtensor._cli.fold.settings import Settings
from tests.fold.samples import features_of

CPU = torch.device("cpu")


def test_offloading_moves_all_but_the_layers_of_the_language_model():
    model = load_model(None, torch.float32, CPU)
    names = list(model.state_dict())
    place(model, torch.device("meta"), offload_lm=True, shard_lm=False)
    assert list(model.state_dict()) == names
    assert all(t.is_cpu == name.startswith("esmc.layers.") for name, t in model.state_dict().items())
    assert model.device.type == model.esmc.device.type == "meta"
    assert model.esmc.layers[0].mlp(torch.ones(2, 32, device="meta")).is_meta


def fold_in_bf16_with_a_sharded_language_model():
    meshes, model, dtypes = st.init_meshes(dist.get_world_size()), load_model(None, torch.bfloat16, CPU), set()
    place(model, meshes.device, offload_lm=False, shard_lm=True)
    for layer in model.folding_trunk.layers:
        layer.register_forward_hook(lambda _, __, pair: dtypes.add((type(pair), pair.dtype)))
    features = features_of("MKTAYIA")[1] if dist.get_rank() == 0 else None
    list(fold_sharded(st.prepare(model, meshes.domain), features, meshes.domain, Settings(seeds=(0,), steps=2)))
    matrices = [weight for weight in model.esmc.layers.parameters() if weight.ndim > 1]
    assert dtypes == {(st.ShardTensor, torch.bfloat16)}
    assert all(isinstance(weight, DTensor) for weight in matrices)
    return sum(weight.to_local().numel() for weight in matrices) / sum(weight.numel() for weight in matrices)


def test_the_trunk_runs_in_bf16_and_each_rank_ends_with_its_share_of_the_language_model():
    check_weights(None)  # imports transformers once, for both ranks
    assert st.launch(fold_in_bf16_with_a_sharded_language_model, 2) == [0.5, 0.5]
