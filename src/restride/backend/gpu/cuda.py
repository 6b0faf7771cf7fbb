"""The CUDA launcher."""

import ctypes
import functools
import operator
import sys
from collections.abc import Sequence
from typing import Any

from restride._support.errors import BackendError, import_extra
from restride.arrays import DeviceView
from restride.backend import StageRunner
from restride.backend.gpu.cuda_driver import DriverDevice, checked, driver, on_device, release_with
from restride.backend.gpu.runner import StageOnDevice
from restride.backend.gpu.variants import GROUP
from restride.backend.lowering import unsupported
from restride.plan.model import Plan, Stage

nvrtc = import_extra("cuda.bindings.nvrtc", "cuda")

_PARAMETER_BYTES = 4096  # what every CUDA device accepts

PRELUDE = """
typedef unsigned char u8; typedef unsigned short u16; typedef unsigned int u32; typedef unsigned long long u64;
typedef signed char i8; typedef short i16; typedef int i32; typedef long long i64;
typedef float f32; typedef double f64;
#define KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define GLOBAL
#define SHARED __shared__
#define SHARED_POINTER
#define RESTRICT __restrict__
#define BARRIER __syncthreads()
#define FULL_BARRIER __syncthreads()
#define SHUFFLE_SPACE(type, count)
#define SHUFFLE_DOWN(to, from, distance) to = __shfl_down_sync(0xffffffffu, from, distance)
#define THREAD threadIdx.x
#define GROUP_X blockIdx.x
#define GROUP_Y blockIdx.y
#define HIGH_PRODUCT __umulhi
#define AS_f32 __uint_as_float
#define AS_f64(bits) __longlong_as_double((i64)(bits))
#define AS_u32 __float_as_uint
#define AS_u64(value) (u64)__double_as_longlong(value)
#define ARGUMENT(name) char *name
#define OPEN(name)
__device__ inline f32 widen_half(u16 h) { f32 x; asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(h)); return x; }
__device__ inline u16 narrow_half(f32 x) { u16 h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x)); return h; }
"""


def open_device(choice: Any) -> DriverDevice:
    device = DriverDevice(0 if choice is None else operator.index(choice))
    _check_versions()
    return device


@functools.cache
def _compiler_major() -> int:
    """The bindings use an NVRTC that is already in the process. PyTorch loads its own on import, and CuPy on demand."""
    if cupy := sys.modules.get("cupy"):
        cupy.cuda.nvrtc.getVersion()
    return nvrtc.nvrtcVersion()[1]


def _check_versions() -> None:
    """A driver runs code from any compiler of its own major version or before."""
    compiler, newest = _compiler_major(), checked(driver.cuDriverGetVersion()) // 1000
    if compiler > newest:
        raise BackendError(
            f"code from NVRTC {compiler} cannot run on this CUDA {newest} driver: "
            "update the driver, or for CUDA 12 install restride[cuda12] in place of restride[cuda]"
        )


def refusal(plan: Plan, device: Any) -> str | None:
    return unsupported(plan)


def prepare(plan: Plan, stage: Stage, device: Any, threads: int) -> StageRunner:
    return StageOnDevice(_Launcher(), plan, stage)


def compile_cubin(source: str, architecture: int) -> bytes:
    """Machine code for a compute capability such as 90. Needs no GPU."""
    _, program = nvrtc.nvrtcCreateProgram((PRELUDE + source).encode(), b"move.cu", 0, [], [])
    options = [f"--gpu-architecture=sm_{architecture}".encode(), b"--fmad=false", b"--disable-warnings"]
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), options)[0]:
            log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise BackendError(f"NVRTC could not build a kernel for sm_{architecture}: {log.decode()}")
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class _Kernel:
    def __init__(self, source: str, ordinal: int) -> None:
        _check_versions()
        with on_device(ordinal):
            major, minor = (
                checked(driver.cuDeviceGetAttribute(attribute, checked(driver.cuDeviceGet(ordinal))))
                for attribute in (
                    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                    driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
                )
            )
            module = checked(driver.cuModuleLoadData(compile_cubin(source, 10 * major + minor)))
            self.function = checked(driver.cuModuleGetFunction(module, b"move"))
        release_with(self, ordinal, driver.cuModuleUnload, module)


class _Launcher:
    native_half = True

    def most_buffers(self, device: Any) -> int:
        """How many buffers one kernel may take. Each is a pointer, after the table's."""
        return _PARAMETER_BYTES // ctypes.sizeof(ctypes.c_uint64) - 1

    def compile(self, source: str, device: Any) -> _Kernel:
        return _Kernel(source, device.ordinal)

    def launch(
        self,
        kernel: _Kernel,
        table: DeviceView,
        views: Sequence[DeviceView],
        grid: tuple[int, int],
        dests: Sequence[DeviceView],
    ) -> None:
        device: Any = dests[0].device
        kind = ctypes.c_uint64 * (len(views) + 1)
        values = kind(table.offset, *[view.offset for view in views])
        first = ctypes.addressof(values)
        pointers = kind(*range(first, first + ctypes.sizeof(values), 8))
        with on_device(device.ordinal):
            checked(
                driver.cuLaunchKernel(
                    kernel.function, *grid, 1, GROUP, 1, 1, 0, device.stream, ctypes.addressof(pointers), 0
                )
            )
