"""JAX arrays and tracers, and JAX's dtype rules."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from restride._support.dtypes import Array, DType
from restride.arrays.library import Library, View


class JaxPromotion(NamedTuple):
    """`weak` marks an array that came from a Python number. `mode` keeps traces apart under other settings."""

    weak: bool
    mode: tuple[Any, ...]

    @property
    def strong(self) -> "JaxPromotion":
        return self._replace(weak=False)

    def held(self, dtype: DType) -> DType:
        return jax.dtypes.canonicalize_dtype(dtype)

    def result(self, function: str, operands: Sequence[Any]) -> tuple[DType, "JaxPromotion"]:
        samples = [self._sample(*operand) if isinstance(operand, tuple) else operand for operand in operands]
        if function in ("clip", "concatenate", "stack"):
            dtype, weak = jax.dtypes.result_type(*samples, return_weak_type_flag=True)
        else:
            found = jax.eval_shape(functools.partial(_applied, function, samples))
            dtype, weak = found.dtype, found.weak_type
        return np.dtype(dtype), self._replace(weak=weak)

    def _sample(self, dtype: DType, promotion: Any) -> Any:
        weak = promotion is not None and promotion.weak and dtype.kind in "ifc"
        return np.ones((), dtype).item() if weak else np.ones((), self.held(dtype))


def _applied(function: str, samples: list[Any]) -> Any:
    return getattr(jnp, function)(*samples)


def is_tracer(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


class JaxLibrary(Library):
    name = "jax"

    def view(self, array: Any) -> View:
        if is_tracer(array):
            raise TypeError("a value that JAX is tracing has no buffer, and so no plan: use a concrete array")
        return np.asarray(array)

    def takes_part(self, array: Any) -> bool:
        if is_tracer(array):
            return True
        device, *others = array.devices()
        return bool(others) or device.platform != "cpu"

    def promotion(self, array: Any) -> JaxPromotion:
        return JaxPromotion(
            jax.typeof(array).weak_type, (jax.config.jax_enable_x64, jax.config.jax_numpy_dtype_promotion)
        )

    def is_transient(self, array: Any) -> bool:
        return is_tracer(array)

    def writable_view(self, array: Any) -> View:
        raise TypeError("out= is a JAX array, and those are immutable")

    def adopt(self, result: Array, like: Any) -> Any:
        return jax.device_put(result, like.device if like.committed else None, may_alias=True)


LIBRARY = JaxLibrary()
