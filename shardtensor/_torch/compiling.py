"""The private switches of ``torch.compile``."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
import wrapt
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch._subclasses.fake_tensor import UnsupportedFakeTensorException
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])

_FUNCTIONAL = torch._C._TorchDispatchModeKey.FUNCTIONAL
_SKIP = eval_frame._FrameAction.SKIP
with ThreadPoolExecutor(1) as _new_thread:
    _USUAL_KEYS = [
        _new_thread.submit(keys).result()
        for keys in (torch._C._dispatch_tls_local_include_set, torch._C._dispatch_tls_local_exclude_set)
    ]

#: Raising this while a graph is traced ends the graph, and the call runs eagerly.
GraphBreak = UnsupportedFakeTensorException
#: While tracing, torch rewrites some ops in Python before any subclass sees them.
no_python_rewrites = torch._C._DisablePythonDispatcher


def is_compiling() -> bool:
    """Whether the compiler is at work. Torch 2.11's own flag is off while it runs a subclass on fake tensors."""
    return torch.compiler.is_compiling() or torch._guards.TracingContext.try_get() is not None


def is_recording() -> bool:
    """Whether ops are being written into a graph, as opposed to run."""
    return torch._C._get_dispatch_mode(_FUNCTIONAL) is not None


def never_compiled(function: F) -> F:
    """Keep the compiler from reading a function, and all that it calls, as the user's code. It costs nothing."""
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(_SKIP, _SKIP))
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function


def never_traced(package: str) -> None:
    """Make the compiler end its graph at any call into this package."""
    wrapt.register_post_import_hook(lambda rules: rules.add(package), "torch._dynamo.trace_rules")


def keep_every_call(op: Any) -> None:
    """Stop the compiler from dropping, merging or repeating calls of this op, or moving them into backward."""
    _register_effectful_op(op._opoverload, _EffectType.ORDERED)


@contextmanager
def never_recomputed() -> Iterator[dict[str, Any]]:
    """A scope whose ops are exempt from checkpointing. It yields a dict that belongs to their graph."""
    if (mode := get_proxy_mode()) is None:
        yield {}
        return
    last = next(iter(reversed(mode.tracer.graph.nodes)))
    yield vars(mode.tracer).setdefault("shardtensor_notes", {})
    for node in itertools.takewhile(lambda node: node is not last, reversed(mode.tracer.graph.nodes)):
        node.meta.pop("recompute", None)


def has_recorded_backward() -> bool:
    mode = get_proxy_mode()
    return mode is not None and any(
        node.meta.get("partitioner_tag") == "is_backward" for node in mode.tracer.graph.nodes
    )


def keep_whole_under_ddp(tensor_type: type) -> None:
    """Stop DDP from splitting graphs that take this subclass: it would hand the pieces a shard for the tensor."""

    def compile_whole(split: Any, optimizer: Any, args: Any, kwargs: Any) -> Any:
        is_ours = any(isinstance(each, tensor_type) for each in args[1])
        return (optimizer.backend_compile_fn if is_ours else split)(*args, **kwargs)

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "DDPOptimizer.compile_fn", compile_whole),
        "torch._dynamo.backends.distributed",
    )


def around_graphs(run: Callable[[Callable[[list[Any]], Any], list[Any]], Any]) -> None:
    """Make each compiled graph that takes a tensor subclass run as ``run(graph, inputs)``."""

    def post_compile(original: Any, _: Any, args: Any, kwargs: Any) -> Any:
        graph = original(*args, **kwargs)
        return graph if graph is args[0] else functools.wraps(graph)(lambda inputs: run(graph, inputs))

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "AOTDispatchSubclassWrapper.post_compile", post_compile),
        "torch._functorch._aot_autograd.runtime_wrappers",
    )


def mark_static(tensor: Tensor) -> Tensor:
    tensor._dynamo_static_indices = set(range(tensor.ndim))  # type: ignore[attr-defined]
    return tensor


def in_compiled_graph() -> bool:
    """Whether the caller was reached from a compiled graph. It walks the stack."""
    frame: Any = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("torch._functorch._aot_autograd"):
        frame = frame.f_back
    return frame is not None


def compiled_kernel(function: Callable[..., Any], dynamic_dims: Sequence[Sequence[int]]) -> Callable[..., Any]:
    """Compile a function of plain tensors once, for any length of these dims of each. It rounds where torch would."""
    # The compiler does not read this package, and it counts graphs against a limit for each code object.
    graph = torch.fx.Graph()
    tracer = torch.fx.proxy.GraphAppendingTracer(graph)
    results = function(*(torch.fx.Proxy(graph.placeholder(f"x{i}"), tracer) for i in range(len(dynamic_dims))))
    graph.output(tracer.create_arg(results))
    module = torch.fx.GraphModule(torch.nn.Module(), graph)
    compiled = torch.compile(module.forward, fullgraph=True, dynamic=True, options={"emulate_precision_casts": True})

    def run(*tensors: Tensor) -> Any:
        aliases = [tensor.detach() for tensor in tensors]
        for alias, dynamic in zip(aliases, dynamic_dims, strict=True):
            alias._dynamo_static_indices = set(range(alias.ndim)).difference(dynamic)  # type: ignore[attr-defined]
        return compiled(*aliases)

    return run


@contextmanager
def outside_dispatch() -> Iterator[None]:
    """The state of a new thread, whatever modes and dispatcher calls are running. The compiler needs that."""
    with (
        _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext(),
        torch._C._ForceDispatchKeyGuard(*_USUAL_KEYS),
        torch._C._EnableTorchFunction(),
        torch.no_grad(),
    ):
        yield
