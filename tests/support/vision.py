"""Makes torchvision importable beside a CPU build of PyTorch."""

import functools
import importlib
from unittest import mock


@functools.cache
def import_torchvision():
    """PyPI's torchvision is built for CUDA, so its C++ operators do not load, and describing their shapes fails.

    No test uses those operators, so the descriptions are skipped. Call this before importing timm or transformers.
    """
    import torch

    register_fake = torch.library.register_fake

    def register_others(operator, *args, **kwargs):
        if str(operator).startswith("torchvision::"):
            return lambda function: function
        return register_fake(operator, *args, **kwargs)

    with mock.patch.object(torch.library, "register_fake", register_others):
        importlib.import_module("torchvision")
