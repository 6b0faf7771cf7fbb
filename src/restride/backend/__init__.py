"""Ways to run a plan. Each is a module that is imported when first needed."""

import functools
import importlib
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, Protocol, TypeAlias, cast

from restride._support.dtypes import Array
from restride.plan.model import Plan, Stage

StageRunner: TypeAlias = Callable[[tuple[Any, ...], Sequence[Array]], None]
"""Runs one stage, given a view of each of the plan's buffers and a host copy of each of its tables."""

kernel_result: ContextVar[int | None] = ContextVar("restride.kernel_result", default=None)
"""Set as compiled code returns, so that a caller who was interrupted can tell whether a stage has run."""

openmp: ContextVar[int | None] = ContextVar("restride.openmp", default=None)
"""The address of `GOMP_parallel`, where kernels are to run on the threads of the library that has it.

Those spin for milliseconds after each of its operators, and would take the cores from threads of our own.
"""

_MODULES = {"numpy": "numpy", "llvm": "llvm", "opencl": "gpu.opencl", "cuda": "gpu.cuda"}
NAMES = tuple(_MODULES)


class Backend(Protocol):
    def open_device(self, choice: Any) -> Any:
        """The device to which host arrays are copied, or None for a backend that runs on the host. May raise."""

    def refusal(self, plan: Plan, device: Any) -> str | None:
        """Why this backend cannot run the plan, if it cannot."""

    def prepare(self, plan: Plan, stage: Stage, device: Any, threads: int) -> StageRunner:
        """Compile and schedule one stage."""


@functools.cache
def load(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"restride.backend.{_MODULES[name]}"))


def backends() -> list[str]:
    """The backends that are usable here, of "numpy", "llvm", "opencl" and "cuda".

    OpenCL is listed only if one of its devices can build and run a kernel.
    """
    usable = []
    for name in NAMES:
        try:
            load(name).open_device(None)
        except Exception:  # drivers fail in many ways, and all of them mean "not here"
            continue
        usable.append(name)
    return usable
