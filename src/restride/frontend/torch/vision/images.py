"""Images whose kernels are only noted. torchvision finds those kernels in its registry, as it does any subclass's.

Only torchvision's own transforms are given one. Whatever else they do with it gets the finished tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map
from torchvision import tv_tensors
from torchvision.transforms.v2 import functional
from torchvision.transforms.v2.functional._utils import _KERNEL_REGISTRY

from restride.frontend.log.library import LARGE, Host
from restride.frontend.torch.vision import passes, rules
from restride.frontend.torch.vision.steps import Role, Step

_Tensor = torch.Tensor
_NOTHING = torch.empty(0, device="cpu")
_WITHOUT_RULES = ("pad", "equalize")


class LateImage:
    """`steps` are still to be applied to `source`. Without any, it stands for `original`, whose type is `kind`."""

    kind: Any
    is_mask: bool
    source: torch.Tensor
    original: torch.Tensor | None
    steps: tuple[Step, ...]
    extents: tuple[int, ...]
    element: torch.dtype
    host: Host

    device = torch.device("cpu")
    shape = property(lambda self: torch.Size(self.extents))
    ndim = property(lambda self: len(self.extents))
    dtype = property(lambda self: self.element)

    @property
    def is_private(self) -> bool:
        """Whether it will be a new tensor, and no view. Then nobody can tell a write to it from a copy."""
        return bool(self.steps) and self.steps[-1].role is not Role.VIEW

    def after(self, steps: Sequence[Step]) -> Any:
        made = _Tensor._make_subclass(type(self), _NOTHING)
        made.__dict__ = {"source": self.source, "original": None, "steps": (*self.steps, *steps), "host": self.host}
        made.extents, made.element = steps[-1].shape, steps[-1].dtype
        return made

    def finished(self) -> torch.Tensor:
        if self.original is None:
            self.source, self.steps = passes.run(self.source, self.steps, self.host), ()
            self.original = self.source if self.kind is _Tensor else self.source.as_subclass(self.kind)
        return self.original

    def as_subclass(self, kind: type) -> torch.Tensor:
        return self.finished().as_subclass(kind)

    @classmethod
    def wrap(cls, tensor: torch.Tensor, like: Any, **options: Any) -> torch.Tensor:
        return tensor if cls.kind is _Tensor else tensor.as_subclass(cls.kind)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(lambda x: x.finished() if isinstance(x, LateImage) else x, (args, kwargs or {}))
        return function(*args, **kwargs)


def late(tensor: torch.Tensor, host: Host) -> Any:
    """What stands for an image, a video or a mask, or else the tensor itself."""
    kind = LATE_KINDS[type(tensor)]
    source = tensor if kind.kind is _Tensor else tensor.as_subclass(_Tensor)
    shape = (*source.shape,)
    if source.dtype not in rules.DTYPES or len(shape) < 3 - kind.is_mask or min(shape[-2:]) < 2 or 0 in shape:
        return tensor
    if not passes.is_usual(source) or not (host.is_forced or source.numel() >= LARGE // 2):
        return tensor
    made = _Tensor._make_subclass(kind, _NOTHING)
    made.__dict__ = {"source": source, "original": tensor, "steps": (), "host": host}
    made.extents, made.element = shape, source.dtype
    return made


def _kernel(function: Any, rule: Callable[..., rules.Steps] | None) -> Callable[..., Any]:
    def kernel(image: Any, /, *args: Any, **kwargs: Any) -> Any:
        steps = rule and rule(image, *args, **kwargs)
        return image.after(steps) if steps else _by_library(function, image, args, kwargs)

    return kernel


def _by_library(function: Any, image: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    host, tensor = image.host, image.finished()
    result = run_finished(host, function, tensor, *args, **kwargs)
    return late(result, host) if type(result) is image.kind else result


def run_finished(host: Host, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Code for which there is no rule. Only a forced call goes on to fuse its operators."""
    if not host.is_forced:
        return function(*args, **kwargs)
    host.follow(args)  # type: ignore[attr-defined]
    result = host.invoke(function, *args, **kwargs)
    host.expose()
    return result


def _late_kind(kind: type, base: Any) -> Any:
    """It has the name of what it stands for, which torchvision's messages quote."""
    is_mask = kind is tv_tensors.Mask
    namespace = {"__module__": kind.__module__, "kind": kind, "is_mask": is_mask}
    made = type(base)(kind.__name__, (LateImage, base), namespace)
    table = rules.FOR_MASKS if is_mask else rules.FOR_IMAGES
    for name in (*table, *_WITHOUT_RULES[: 2 - is_mask]):
        function = getattr(functional, name)
        if kind in _KERNEL_REGISTRY[function]:  # otherwise transforms pass it by, as `Grayscale` does a video
            functional.register_kernel(function, made)(_kernel(function, table.get(name)))
    return made


LATE_KINDS = {kind: _late_kind(kind, kind) for kind in (tv_tensors.Image, tv_tensors.Video, tv_tensors.Mask)}
LATE_KINDS[_Tensor] = _late_kind(_Tensor, tv_tensors.Image)
"""The one pure tensor that a transform takes for the image is treated as an image is."""
