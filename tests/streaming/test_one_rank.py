"""A domain of one rank is plain PyTorch, unless it is asked to stream."""

import torch
from torch import nn

import shardtensor as st
from tests.meter import meter
from tests.samples import scattered
from tests.streaming.sizes import tiny_blocks


def transition():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 128), nn.SiLU(), nn.Linear(128, 32)).double()


def test_stream_alone_gives_the_same_values_in_less_memory():
    def run(mesh, model, pair):
        x = st.scatter_sample({"pair": pair}, 0, mesh, {"pair": (1, 2)})["pair"]
        model.zero_grad()
        with st.domain_parallel(mesh), meter() as reading:
            loss = (x + model(x)).square().mean()
            loss.backward()
        return type(x), reading.peak, (loss.item(), [weight.grad for weight in model.parameters()])

    def work():
        model, pair = transition(), torch.randn(1, 192, 192, 32, dtype=torch.float64)
        # The meshes compare equal, and each must keep its own meaning.
        meshes = [st.init_meshes(1, stream_alone=streams).domain for streams in (False, True, False)]
        return [run(mesh, model, pair) for mesh in meshes]

    kinds, peaks, results = zip(*st.launch(work, 1)[0], strict=True)
    assert kinds == (torch.Tensor, st.ShardTensor, torch.Tensor)
    torch.testing.assert_close(results[1], results[0])
    assert peaks[1] < peaks[0] / 2


def test_a_half_precision_product_on_one_rank_is_not_widened(ranks):
    def body(mesh):
        z = scattered(mesh, 1, 9, 9, 8, dtype=torch.bfloat16)
        with tiny_blocks(), torch.profiler.profile(record_shapes=True) as profile:
            torch.einsum("bkid,bkjd->bijd", z.sin(), z.cos()).to_local()
        return {dtype for event in profile.events() if event.name == "aten::bmm" for dtype in event.input_dtypes}

    assert ranks.run(body, (1,)) == [{"c10::BFloat16"}]
