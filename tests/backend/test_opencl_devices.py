"""Which OpenCL devices are offered, and their limits."""

import os
import subprocess
import sys

import numpy as np
import pytest
from oracle import assert_same

import restride as rs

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


def test_a_long_join_stays_within_the_bytes_of_arguments_that_the_device_takes(backend, monkeypatch):
    import pyopencl.array

    from restride.backend.gpu import opencl

    launch, passed = opencl._Launcher.launch, []

    def counted(self, kernel, table, views, *rest):
        passed.append(8 + 16 * len(views))
        launch(self, kernel, table, views, *rest)

    monkeypatch.setattr(opencl._Launcher, "launch", counted)
    queue, parts = opencl.open_device(None).queue, list(np.arange(70 * 3, dtype=np.int32).reshape(70, 3))
    assert_same(rs.concatenate([pyopencl.array.to_device(queue, part) for part in parts]).get(), np.concatenate(parts))
    assert 0 < max(passed) <= queue.device.max_parameter_size
