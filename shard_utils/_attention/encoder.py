"""``nn.TransformerEncoder``, which in inference drops padded positions and returns zeros there.

It does so through nested tensors, and not for a tensor subclass. No handler sees its last layer's result, so its
``__call__`` is wrapped. TorchScript could not compile a wrapped ``forward``.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from shardtensor._tensor.tensor import ShardTensor


def _is_left_aligned(_: Tensor, is_real: Tensor) -> bool:
    """The encoder asks this of its padding, passing the whole sequence, before it sees a subclass."""
    return bool((is_real[:, 1:] <= is_real[:, :-1]).all())


def _drops_padding(encoder: nn.TransformerEncoder, src: Tensor, padding: Tensor) -> bool:
    """Whether torch would, for a plain ``src`` and no other mask."""
    first = encoder.layers[0]
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and src.ndim == 3
        and not (first.training or torch.is_autocast_enabled() or torch.compiler.is_compiling())
        and not (torch.is_grad_enabled() and any(each.requires_grad for each in (src, *first.parameters())))
        and _is_left_aligned(src, padding.logical_not())
    )


def _call(encoder: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("src", "mask", "src_key_padding_mask"), args, strict=False)) | kwargs
    src, padding = given.get("src"), given.get("src_key_padding_mask")
    is_stock = type(encoder).forward is nn.TransformerEncoder.forward
    is_ours = is_stock and isinstance(src, ShardTensor) and given.get("mask") is None
    if not (is_ours and padding is not None and _drops_padding(encoder, given["src"], padding)):
        return nn.Module.__call__(encoder, *args, **kwargs)
    is_padded = padding.bool()[..., None]
    with encoder.layers[-1].register_forward_hook(lambda _, __, result: result.masked_fill(is_padded, 0)):
        return nn.Module.__call__(encoder, *args, **kwargs)


nn.TransformerEncoder.__call__ = _call  # type: ignore[method-assign]
ShardTensor.register_dispatch_handler(torch.ops.aten._nested_tensor_from_mask_left_aligned.default, _is_left_aligned)
