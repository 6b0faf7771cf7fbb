"""Takes back what PyTorch operators did outside a call: writes into tensors, and draws of random numbers."""

from collections.abc import Iterable
from contextlib import ExitStack

import torch


def generator_states(devices: Iterable[torch.device]) -> dict[torch.Generator, torch.Tensor]:
    """The state of the default generator of each device."""
    generators = [
        torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        for device in devices
    ]
    return {generator: generator.get_state() for generator in generators}


class Undo:
    def __init__(self) -> None:
        self._actions = ExitStack()

    def before_write(self, tensor: torch.Tensor) -> None:
        """The version counter will go back too, so that autograd still accepts what it saved before the call."""
        if not tensor.is_inference():
            self._actions.enter_context(torch.autograd._unsafe_preserve_version_counter(tensor))
        with torch.inference_mode():
            cells = tensor[tuple([slice(None) if stride else slice(1) for stride in tensor.stride()])]
            self._actions.callback(_put_back, cells, cells.clone())

    def before_draw(self, devices: Iterable[torch.device]) -> None:
        for generator, state in generator_states(devices).items():
            self._actions.callback(generator.set_state, state)

    def restore(self) -> None:
        self._actions.close()


def _put_back(tensor: torch.Tensor, contents: torch.Tensor) -> None:
    with torch.inference_mode():
        tensor.copy_(contents)
