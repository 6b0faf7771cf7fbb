"""Which OpenCL devices are offered, and their limits."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.parametrize("backend", ["opencl"], indirect=True)

REPORT = """
import restride as rs
print("opencl" in rs.backends())
try:
    with rs.config(backend="opencl"):
        rs.flip([1, 2])
except rs.BackendError as error:
    print(error)
"""


def test_a_device_that_cannot_build_is_not_listed_and_says_why(backend):
    from restride.backend.gpu.opencl import open_device

    broken = os.environ | {"PYOPENCL_BUILD_OPTIONS": "-Dcell=+"}
    printed = subprocess.run([sys.executable, "-c", REPORT], env=broken, text=True, capture_output=True, check=True)
    listed, *message = printed.stdout.splitlines()
    assert listed == "False"
    assert f"{open_device(None).queue.device.name} cannot build a kernel" in message[0]
    assert "error" in " ".join(message)
    assert len(message) <= 6
