"""The list of a plan's buffers, while it grows."""

from collections.abc import Hashable, Sequence

import numpy as np

from restride._support.dtypes import Array, DType
from restride._support.layout import dense_strides
from restride._support.symbolic import is_symbolic
from restride.plan.model import Buffer, Role


def dense(role: Role, shape: Sequence[int], dtype: DType) -> Buffer:
    return Buffer(role, tuple(shape), dense_strides(shape, dtype.itemsize), dtype)


class Buffers(list[Buffer]):
    """Each method gives the position of a buffer."""

    def __init__(self) -> None:
        super().__init__()
        self._positions: dict[Hashable, int] = {}

    def add(self, buffer: Buffer) -> int:
        self.append(buffer)
        return len(self) - 1

    def once(self, key: Hashable, buffer: Buffer) -> int:
        """The buffer that was first added under `key`."""
        if key not in self._positions:
            self._positions[key] = self.add(buffer)
        return self._positions[key]

    def constant(self, value: Array) -> int:
        key = value.dtype, value.tobytes() if not value.dtype.hasobject else id(value)
        return self.once(key, Buffer("constant", (), (), value.dtype, value=value))

    def integer(self, value: int, dtype: DType) -> int:
        """A recipe works out one that is symbolic for each run."""
        if is_symbolic(value):
            return self.once((dtype, value), Buffer("constant", (), (), dtype, value=value))  # type: ignore[arg-type]
        return self.constant(np.array(value, dtype))
