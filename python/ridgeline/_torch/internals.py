"""PyTorch's private names. Their twin for C++ is bindings/torch/eager/internals.cpp.

Most are read at the call, so that a release which renames one breaks only what needs it.
"""

import contextlib
import functools
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import batchnorm
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize
from torch.utils._python_dispatch import TorchDispatchMode

NormBase = batchnorm._NormBase
BatchNormBase = batchnorm._BatchNorm
InstanceNormBase = nn.modules.instancenorm._InstanceNorm
WeightNormParametrization = parametrizations._WeightNorm

# Methods, by name.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"
REPLICATE, LOAD = "_replicate_for_data_parallel", "_load_from_state_dict"
CHECK_RANK, UNBATCHED_RANK = "_check_input_dim", "_get_no_batch_dim"
INSTANCE_NORM_HELPERS = ("_apply_instance_norm", "_handle_no_batch_input")
CONVOLVE, OUTPUT_PADDING = "_conv_forward", "_output_padding"
CALL_QUALIFIED_NAMES = {"__call__": "Module._wrapped_call_impl", CALL: "Module._call_impl"}

# A module's dicts, by name.
PARAMETERS, BUFFERS, CHILDREN = "_parameters", "_buffers", "_modules"
FORWARD_PRE_HOOKS = "_forward_pre_hooks"
FORWARD_HOOKS, ALWAYS_CALLED_HOOKS = "_forward_hooks", "_forward_hooks_always_called"
LOAD_HOOKS = "_load_state_dict_pre_hooks"
WEIGHT_NORM_LOAD_HOOK = "_weight_norm_compat_hook"

TO_COPY = torch.ops.aten._to_copy.default

_BACKEND_SETTINGS = """
    cudnn_enabled cudnn_benchmark cudnn_deterministic deterministic_algorithms
    cublas_allow_bf16_reduced_precision_reduction cublas_allow_fp16_reduced_precision_reduction
    cublas_allow_fp16_accumulation cudnn_sdp_enabled flash_sdp_enabled math_sdp_enabled
    mem_efficient_sdp_enabled
"""

_NAMES_IN_A_CALL = """
    _backward_hooks _backward_pre_hooks _forward_hooks _forward_pre_hooks _compiled_call_impl
    _global_backward_hooks _global_backward_pre_hooks _global_forward_hooks
    _global_forward_pre_hooks _forward_hooks_always_called _forward_hooks_with_kwargs
    _forward_pre_hooks_with_kwargs _global_forward_hooks_always_called
    _global_forward_hooks_with_kwargs _get_backward_hooks _get_backward_pre_hooks
    _maybe_warn_non_full_backward_hook _WrappedHook BackwardHook register_hook setup_input_hook
    setup_output_hook _call_impl _slow_forward _get_tracing_state _is_tracing forward grad_fn torch
    _C Tensor compiler is_compiling warnings warn Exception RuntimeError add dict isinstance items
    len next set str tuple type values
"""


def unknown_names_in_call(code: CodeType) -> set[str]:
    """Any of them could be a new way to observe a module, which fusion would bypass."""
    nested = (unknown_names_in_call(c) for c in code.co_consts if isinstance(c, CodeType))
    return set(code.co_names).union(*nested) - set(_NAMES_IN_A_CALL.split())


def children(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def unsaved_buffers(module: nn.Module) -> set[str]:
    return module._non_persistent_buffers_set


def uncompiled(model: nn.Module) -> nn.Module:
    """`torch.compile` wraps a model, and puts a prefix on every key."""
    return dict(model._modules.items()).get("_orig_mod", model)  # type: ignore[return-value]


def forward_hooks(module: nn.Module) -> tuple[dict[Any, Any], dict[Any, Any]]:
    """Those before the call, and those after it."""
    return module._forward_pre_hooks, module._forward_hooks


def has_global_forward_hooks() -> bool:
    return bool(every_module._global_forward_hooks or every_module._global_forward_pre_hooks)


def hook_tables(module: nn.Module) -> tuple[dict[int, Any], ...]:
    """All that a call of the module consults."""
    return (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
        every_module._global_forward_hooks,
        every_module._global_forward_pre_hooks,
        every_module._global_backward_hooks,
        every_module._global_backward_pre_hooks,
    )


def is_hooked(module: nn.Module) -> bool:
    return sum(map(len, hook_tables(module))) > 0  # a generator is slow to compile


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


def convert_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor]) -> None:
    model._apply(convert)


def parametrization_cache() -> dict[Any, Any] | None:
    """Inside `parametrize.cached()`."""
    return parametrize._cache if parametrize._cache_enabled else None


def give_parametrized_class(module: Any) -> None:
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


def process_groups() -> dict[Any, Any]:
    """Those that this rank is in. PyTorch changes the dict in place."""
    return torch.distributed.distributed_c10d._world.pg_map


def pytorch_weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return torch._weight_norm(v, g, dim)


def versions(tensors: Iterable[Tensor]) -> list[int]:
    return [tensor._version for tensor in tensors]


def in_compiled_code() -> bool:
    """Also in a frame that the compiler has given up on: it will still try those below."""
    return is_dynamo_compiling() or bool(torch._C._dynamo.eval_frame.get_eval_frame_callback())


def is_exporting() -> bool:
    """In PyTorch 2.11 the public function is also true under `torch.compile`."""
    return torch.compiler.is_exporting() and getattr(torch.compiler, "_is_exporting_flag", True)


def hide_from_torchscript(attribute: str) -> None:
    with contextlib.suppress(AttributeError):  # PyTorch is removing TorchScript
        torch.jit._recursive.ignored_attributes.append(attribute)


def is_scripted(module: nn.Module) -> bool:
    return isinstance(module, getattr(torch.jit, "ScriptModule", ()))


def is_compiler_wrapper(function: Callable[..., Any]) -> bool:
    return hasattr(function, "_torchdynamo_orig_callable")


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_tracing() -> bool:
    """Whether TorchScript's tracer is at work."""
    return not is_dynamo_compiling() and torch._C._get_tracing_state() is not None


def is_transforming() -> bool:
    """Whether torch.func or forward-mode autograd is at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def autocast_widens(op: str, device: str) -> bool:
    """For one of ATen's ops that autocast either runs in float32 or leaves as it is."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(
        f"aten::{op}", f"Autocast{device.upper()}"
    )


def may_mutate_saved_tensors() -> bool:
    return getattr(torch.autograd.graph, "_allow_mutation_on_saved_tensors_enabled", False)


def saved_pool_input(output: Tensor) -> Any:
    """Of the max pool that made `output`. None if there is none, or other hooks have taken it."""
    node = output.grad_fn
    if node is None or not re.fullmatch(r"MaxPool\dDWithIndicesBackward0", node.name()):
        return None
    saved = getattr(node, "_raw_saved_self", None)
    return saved if saved is not None and saved.unpack_hook is None else None


def function_of(tensor: Tensor) -> Any:
    """The `torch.autograd.Function` that made it, or None."""
    return getattr(tensor.grad_fn, "_forward_cls", None)


def function_modes() -> list[Any]:
    return torch.overrides._get_current_function_mode_stack()


def in_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


class DispatchMode(TorchDispatchMode):
    """It lets compiled functions run as they are, and does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


@functools.cache
def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def written_arguments(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.is_write]


@contextlib.contextmanager
def visible_host_copies() -> Iterator[None]:
    """A dispatch mode then sees the copy in `torch.tensor(values, device="cuda")`."""
    before = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)
    try:
        yield
    finally:
        torch._C._set_only_lift_cpu_tensors(before)


@functools.cache
def _backend_getters() -> list[Callable[[], object]]:
    precision = torch._C._get_fp32_precision_getter
    return [
        *(getattr(torch._C, f"_get_{name}") for name in _BACKEND_SETTINGS.split()),
        *(functools.partial(precision, "cuda", op) for op in ("matmul", "conv", "rnn")),
    ]


def backend_settings() -> tuple[object, ...]:
    """Those of `torch.backends` that choose a GPU's kernels."""
    return tuple([get() for get in _backend_getters()])


def without_transforms() -> AbstractContextManager[Any]:
    return torch._C._DisableFuncTorch()


def is_batched_gradient(grad: Tensor) -> bool:
    return torch._C._functorch.is_legacy_batchedtensor(grad)


def is_transformed(tensor: Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(tensor)


def untracked(tensor: Tensor) -> Tensor:
    """Without the wrappers of `torch.func.grad`."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def node_class(function: type[torch.autograd.Function]) -> Any:
    """Autograd calls its `apply` for backward."""
    return function._backward_cls


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`apply` without the microseconds that it spends in Python on torch.func."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]
