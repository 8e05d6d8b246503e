"""The hooks for any command that predicts with Lightning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from shardtensor._cli.run.integrations.interface import Hook, Runner
from shardtensor._cli.run.messages import refuse


def _predict(_: Runner, original: Callable[..., Any], trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if trainer.strategy.launcher is not None or trainer.world_size > 1:
        refuse("The command would start ranks of its own. Leave its devices and nodes at 1, and use --ranks.")
    return original(trainer, *args, **kwargs)


def _keep_on_host(_: Runner, original: object, strategy: object, batch: Any, *args: Any, **kwargs: Any) -> Any:
    return batch


HOOKS: dict[str, Hook] = {
    "pytorch_lightning.Trainer.predict": _predict,
    "pytorch_lightning.strategies.Strategy.batch_to_device": _keep_on_host,
}
