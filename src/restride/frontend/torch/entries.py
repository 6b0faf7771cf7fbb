"""One line of a tape."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from restride.frontend.torch.forms import TorchOperation
from restride.frontend.torch.values import Value


class Entry(NamedTuple):
    operation: TorchOperation
    operands: Sequence[Value]
    floats: Sequence[float]
    results: Sequence[Value]

    @property
    def written(self) -> Sequence[Value]:
        target = self.operation.form.target
        return self.results if target is None else [self.operands[target]]

    def count_write(self) -> None:
        """Autograd tells by a tensor's version whether what it has saved is still good."""
        value = None if self.results else self.written[0]
        while value is not None and (tensor := value.tensor()) is None:
            value = value.parent
        if value is not None and not tensor.is_inference():  # type: ignore[union-attr]
            torch.autograd.graph.increment_version(tensor)
