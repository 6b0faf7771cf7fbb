"""The OpenCL launcher."""

import functools
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from restride._support.dtypes import FLOAT32
from restride._support.errors import BackendError, import_extra
from restride.arrays import DeviceView
from restride.backend import StageRunner
from restride.backend.gpu.runner import StageOnDevice
from restride.backend.gpu.variants import GROUP
from restride.backend.lowering import lower, unsupported
from restride.plan.boxes import complete_boxes
from restride.plan.model import Plan, Stage

cl = import_extra("pyopencl", "opencl")

from restride.arrays.opencl import OpenCLDevice, errors_named  # noqa: E402

_ARGUMENT_BYTES = 8  # a pointer or an offset

PRELUDE = """
#pragma OPENCL FP_CONTRACT OFF
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
typedef double f64;
#endif
typedef uchar u8; typedef ushort u16; typedef uint u32; typedef ulong u64;
typedef char i8; typedef short i16; typedef int i32; typedef long i64; typedef float f32;
#define KERNEL(threads) __kernel __attribute__((reqd_work_group_size(threads, 1, 1))) void
#define GLOBAL __global
#define SHARED __local
#define SHARED_POINTER __local
#define RESTRICT restrict
#define BARRIER barrier(CLK_LOCAL_MEM_FENCE)
#define FULL_BARRIER barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE)
#define SHUFFLE_SPACE(type, count) __local type shuffled[count];
#define SHUFFLE_DOWN(to, from, distance) shuffled[thread] = from; BARRIER; to = shuffled[thread + distance]; BARRIER
#define THREAD (u32)get_local_id(0)
#define GROUP_X (u32)get_group_id(0)
#define GROUP_Y (u32)get_group_id(1)
#define HIGH_PRODUCT mul_hi
#define AS_f32 as_float
#define AS_f64 as_double
#define AS_u32 as_uint
#define AS_u64 as_ulong
#define ARGUMENT(name) __global char *name, const i64 name##_offset
#define OPEN(name) name += name##_offset;
"""
_PROBE = "KERNEL(1) move(GLOBAL i32 *cell) { *cell += 1; }"
_LOG_LINES_SHOWN = 6


@functools.lru_cache(16)
def open_device(choice: Any) -> OpenCLDevice:
    """A queue, a device, an index, part of a name, or None for any. Of several that work, GPUs come first."""
    if isinstance(choice, cl.CommandQueue):
        return OpenCLDevice(choice)
    with errors_named("no OpenCL device could be opened; is a driver installed?"):
        candidates = [choice] if isinstance(choice, cl.Device) else _matching_devices(choice)
    faults = []
    for candidate in candidates:
        opened = _tried(candidate)
        if isinstance(opened, OpenCLDevice):
            return opened
        faults.append(opened)
    raise BackendError(faults[0])


def _matching_devices(choice: int | str | None) -> list[Any]:
    devices = [device for platform in cl.get_platforms() for device in platform.get_devices()]
    if choice is None:
        matches = sorted(devices, key=lambda device: not device.type & cl.device_type.GPU)
    elif isinstance(choice, str):
        matches = [device for device in devices if choice.lower() in f"{device.platform.name} {device.name}".lower()]
    else:
        matches = [device for index, device in enumerate(devices) if index == choice]
    if not matches:
        raise BackendError(f"no OpenCL device matches {choice!r}; there are {[device.name for device in devices]}")
    return matches


@functools.cache
def _tried(hardware: Any) -> OpenCLDevice | str:
    """The device once it has built and run a kernel, or else what went wrong. Drivers list devices that cannot."""
    try:
        with errors_named(f"the OpenCL device {hardware.name} cannot run a kernel"):
            device = OpenCLDevice(cl.CommandQueue(cl.Context([hardware])))
            kernel, cell = _built(_PROBE, device.queue), device.upload(np.zeros(1, np.int32))
            kernel.set_arg(0, cell.memory)
            cl.enqueue_nd_range_kernel(device.queue, kernel, (1,), (1,)).wait()
            ran = device.download(cell)[0] == 1
    except (BackendError, MemoryError) as error:
        return str(error)
    return device if ran else f"the OpenCL device {hardware.name} gave a wrong result for a test kernel"


def _built(source: str, queue: Any) -> Any:
    options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * _divides_exactly(queue.device)]
    try:
        with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
            program = cl.Program(queue.context, PRELUDE + source).build(options, [queue.device], cache_dir=False)
        return cl.Kernel(program, "move")
    except cl.Error as error:
        # PyOpenCL puts the driver's log between a line that names the device and the options.
        log = re.search(r"^Build on .*?:$(.*?)^\(options: ", str(error), re.MULTILINE | re.DOTALL)
        lines = [line for line in (log[1] if log else "").splitlines() if line.strip()] or [str(error)]
        shown = "\n".join(lines[:_LOG_LINES_SHOWN])
        raise BackendError(f"the OpenCL device {queue.device.name} cannot build a kernel: {shown}") from None


def refusal(plan: Plan, device: OpenCLDevice) -> str | None:
    reason, hardware = unsupported(plan), device.queue.device
    if reason:
        return reason
    boxes = [box for stage in plan.stages for box in complete_boxes(stage)]
    distinct = {box.expression: box for box in boxes}.values()
    steps = {step[:2] for box in distinct for part in lower(box, native_half=False) for step in part.expression}
    if not hardware.double_fp_config and any(dtype == np.float64 for _, dtype in steps):
        return f"{hardware.name} has no float64 arithmetic"
    if not steps.isdisjoint([("divide", FLOAT32), ("sqrt", FLOAT32)]) and not _divides_exactly(hardware):
        return f"{hardware.name} cannot round a float32 division or square root correctly"
    return f"{hardware.name} cannot run groups of {GROUP} threads" if hardware.max_work_group_size < GROUP else None


def prepare(plan: Plan, stage: Stage, device: OpenCLDevice, threads: int) -> StageRunner:
    return StageOnDevice(_Launcher(), plan, stage)


def _divides_exactly(hardware: Any) -> bool:
    return bool(hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT)


class _Launcher:
    native_half = False  # integer arithmetic needs no cl_khr_fp16

    def most_buffers(self, device: OpenCLDevice) -> int:
        """How many buffers one kernel may take. Each is a pointer and an offset, after the table's pointer."""
        return int(device.queue.device.max_parameter_size - _ARGUMENT_BYTES) // (2 * _ARGUMENT_BYTES)

    def compile(self, source: str, device: OpenCLDevice) -> Any:
        return _built(source, device.queue), threading.Lock()

    def launch(
        self,
        kernel: Any,
        table: DeviceView,
        views: Sequence[DeviceView],
        grid: tuple[int, int],
        dests: Sequence[DeviceView],
    ) -> None:
        (function, lock), queue = kernel, dests[0].device.queue  # type: ignore[attr-defined]
        waits = [event for view in (table, *views) for event in view.array.events]
        with lock, errors_named("an OpenCL kernel could not be launched"):  # a kernel object holds its arguments
            function.set_arg(0, table.memory)
            for position, view in enumerate(views):
                function.set_arg(2 * position + 1, view.memory)
                function.set_arg(2 * position + 2, np.int64(view.offset))
            event = cl.enqueue_nd_range_kernel(queue, function, (grid[0] * GROUP, grid[1]), (GROUP, 1), wait_for=waits)
        for dest in dests:
            dest.array.add_event(event)
