"""What PyTorch's functions and operators do beside giving a result: what they read, write and draw."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from restride.frontend.torch.tape import Value, instances

aten = torch.ops.aten

METADATA = frozenset(
    """shape size stride dim ndim ndimension numel nelement __len__ dtype device layout requires_grad element_size
    itemsize nbytes is_contiguous is_floating_point is_complex is_signed is_cpu is_cuda is_meta is_mps is_xpu is_xla
    is_sparse is_sparse_csr is_nested is_quantized is_mkldnn get_device dim_order names has_names result_type
    is_same_size is_conj is_neg __hash__ _set_grad_enabled""".split()  # noqa: SIM905
)
"""These tell only what every call's guards compare."""

MAY_IGNORE_VALUES = frozenset(
    """to type type_as view_as reshape_as expand_as new new_tensor
    batch_norm instance_norm multi_head_attention_forward""".split()  # noqa: SIM905
)
"""These may take a tensor and never look at its values. Where they do look, an operator shows it."""

_EXPOSES_MEMORY = frozenset(
    """numpy __array__ __dlpack__ __cuda_array_interface__ data_ptr const_data_ptr untyped_storage storage
    _typed_storage __reduce_ex__ __deepcopy__ share_memory_ apply_ map_ map2_ _cdata set_ is_set_to""".split()  # noqa: SIM905
)
_USES_AUTOGRAD_STATE = frozenset(
    """backward grad
    requires_grad_ detach_ register_hook register_post_accumulate_grad_hook retain_grad retains_grad _grad grad_fn
    is_leaf _version _base _is_view is_inference is_pinned is_shared _make_dual""".split()  # noqa: SIM905
)
_TAKE_ONLY_A_LAYOUT = frozenset(
    """empty_like zeros_like ones_like full_like new_empty new_empty_strided new_zeros new_ones new_full
    rand_like randn_like randint_like""".split()  # noqa: SIM905
)
_PRINTS = frozenset(["__repr__", "__str__"])
_UPDATES_STATISTICS = ("native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "batch_norm_update_stats")


def spelling(function: Any) -> str:
    """The name that the user wrote. A property's setter is `name =`."""
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__", "__delete__"):
        owner = function.__self__
        return getattr(owner, "fget", owner).__name__ + ("" if name == "__get__" else " =")
    return name.partition(".")[0]


def is_method(function: Any) -> bool:
    """Whether it is a method or a property of tensors, and not a function of the `torch` module."""
    return getattr(function, "__name__", "") == "__get__" or getattr(function, "__qualname__", "").startswith(
        ("Tensor.", "TensorBase.", "_TensorBase.")
    )


def why_unfollowable(function: Any, name: str, kwargs: dict[str, Any]) -> str | None:
    if name in _EXPOSES_MEMORY:
        return "hands out a tensor's memory; do that outside, and fuse the work before and after it"
    if name in _USES_AUTOGRAD_STATE or name.endswith(" =") or kwargs.get("requires_grad"):
        return "uses or changes a tensor's state, which no operator shows; do that outside"
    if name in _PRINTS:
        return "prints a tensor; print it outside"
    if isinstance(function, torch._ops.HigherOrderOperator):
        return "is part of a transform of another function; fuse the work before and after it"
    if name == "multi_head_attention_forward" and _has_fast_path(kwargs):
        return "has a fast path for padded sequences, which PyTorch leaves while it is traced"
    return None


def _has_fast_path(kwargs: dict[str, Any]) -> bool:
    return kwargs.get("key_padding_mask") is not None and not kwargs.get("training")


def as_one_operator(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, tuple[Any, ...]] | None:
    """For a function that is better recorded whole, because its parts branch on values only to check them."""
    if name == "one_hot" and args:
        classes = args[1] if len(args) > 1 else kwargs.get("num_classes", -1)
        if type(classes) is int and classes > 0:
            return aten.one_hot.default, (args[0], classes)
    return None


@functools.cache
def is_composite(operator: Any) -> bool:
    """Whether it is defined only in terms of other operators."""
    if not torch._C._dispatch_has_kernel(operator.name()):
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return has("CompositeImplicitAutograd") and not any(map(has, ("CPU", "CUDA", "CompositeExplicitAutograd")))


def takes_only_a_layout(function: Any) -> bool:
    """Whether it reads nothing of its first argument but the shape, strides, dtype and device."""
    return getattr(function, "namespace", None) == "aten" and spelling(function) in _TAKE_ONLY_A_LAYOUT


def named_arguments(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip([argument.name for argument in operator._schema.arguments], args)) | kwargs


def updates_statistics(function: Any) -> bool:
    """Whether it is a batch norm, whose schema does not say that it writes, and whose writes autograd ignores."""
    return spelling(function) in _UPDATES_STATISTICS


def may_change_layout(function: Any, written: torch.Tensor) -> bool:
    return torch.Tag.inplace_view in function.tags or spelling(function) == "set_" or not written.numel()


def written(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    if not isinstance(function, torch._ops.OpOverload):
        return []
    given = named_arguments(function, args, kwargs)
    names = [item.name for item in function._schema.arguments if item.alias_info and item.alias_info.is_write]
    if updates_statistics(function) and given.get("training", True):
        names = ["running_mean", "running_var"]
    return instances([given.get(name) for name in names], torch.Tensor)


def view_out_of_place(function: Callable[..., Any]) -> Any:
    """For an operator that changes only a tensor's shape and strides, as `squeeze_` does, the one for a view."""
    name, _, overload = str(function).removeprefix("aten.").partition(".")
    if name in ("squeeze_", "unsqueeze_", "t_", "as_strided_"):
        return getattr(getattr(aten, name[:-1]), overload)
    return aten.transpose.int if name == "transpose_" else None


def is_random(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(function, "tags", ()):
        return False
    return "attention" not in str(function) or bool(named_arguments(function, args, kwargs).get("dropout_p"))


def depends_on_values(function: Any, args: tuple[Any, ...], leaves: list[Any]) -> bool:
    """Whether the values of the inputs may decide a result's shape, or a result that is not a tensor."""
    is_assertion = all(leaf is None for leaf in leaves) and "foreach" not in str(function)
    if is_assertion or any(leaf is not None and not isinstance(leaf, torch.Tensor) for leaf in leaves):
        return True
    if function is aten.index.Tensor:
        return any(index.layout.dtype in (torch.bool, torch.uint8) for index in instances(args[1], Value))
    if not isinstance(function, torch._ops.OpOverload):
        return bool(function.segment.deciding)
    if function is aten.one_hot.default:
        return False
    dynamic = torch.Tag.dynamic_output_shape in function.tags or function is aten._pack_padded_sequence.default
    return dynamic or function.namespace != "aten"
