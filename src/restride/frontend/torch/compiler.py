"""The backend of `torch.compile(model, backend="restride")`. Each graph is a Python function, and is fused as one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from restride.frontend.fused import fuse


def backend(graph: torch.fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    graph.real_recompile() if hasattr(graph, "real_recompile") else graph.recompile()
    fused = fuse(graph.forward)
    return lambda *inputs: fused(*inputs)
