import collections
import functools
import gc
import os
import re
import sys
import threading
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import restride as rs
from restride.frontend import computing
from restride.frontend.log import programs
from restride.runtime import recipes

# Tests that start Python again must find the same restride, and `tests.support`.
_ROOT = Path(__file__).parents[1]
os.environ["PYTHONPATH"] = os.pathsep.join([str(_ROOT / "src"), str(_ROOT), os.environ.get("PYTHONPATH", "")])

# The OpenCL driver that scripts/setup-opencl put in this environment, unless the caller chose another.
_VENDORS = Path(sys.prefix, "pocl", "etc", "OpenCL", "vendors")
if _VENDORS.is_dir():
    os.environ.setdefault("OCL_ICD_VENDORS", str(_VENDORS))
# Compiling is nearly all of an OpenCL test's time, so PoCL does not vectorise across work items.
os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")

NO_OPENCL = "needs an OpenCL device that can run a kernel"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the large data sets, and many more random cases")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: runs only with --large")
    config.addinivalue_line("markers", "opencl_cases(n): without --large, OpenCL runs only the first n cases")


def pytest_collection_finish(session):
    """The frameworks' millions of objects would otherwise be searched for garbage again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_collection_modifyitems(config, items):
    """An OpenCL kernel takes ten times as long to compile as a CPU's, so OpenCL is spared cases that are alike."""
    seen = collections.Counter()

    def is_usual(item):
        if item.get_closest_marker("large"):
            return False
        limit = item.get_closest_marker("opencl_cases")
        if limit is None or item.callspec.params["backend"] != "opencl":
            return True
        seen[item.function] += 1
        return seen[item.function] <= limit.args[0]

    if not config.getoption("--large"):
        items[:] = filter(is_usual, items)


@pytest.fixture(scope="session")
def scale(request):
    """How many times more random cases to run than by default."""
    return 20 if request.config.getoption("--large") else 1


@pytest.fixture(autouse=True)
def _no_earlier_programs():
    """Another test's program or recipe would run in the place of a new plan, whatever this test has patched."""
    recipes._by_pattern.clear()
    programs.forget()
    computing._segments.clear()
    if lines := sys.modules.get("restride.frontend.torch.lines"):
        lines.forget()


@pytest.fixture(autouse=True)
def _no_earlier_threads():
    """Dask and Zarr leave idle threads behind, and a capture flushes more often beside any thread but restride's."""
    for thread in threading.enumerate():
        if thread is not threading.main_thread() and not thread.name.startswith("restride"):
            thread.name = f"restride's tests left {thread.name}"


@functools.cache
def _usable_backends():
    return rs.backends()


def _comes_from_opencl(error):
    while error is not None:
        if type(error).__module__.startswith("pyopencl") or (
            isinstance(error, rs.BackendError | ImportError) and "opencl" in str(error).lower()
        ):
            return True
        error = error.__context__
    return False


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Where no OpenCL device works, a test that turns out to need one is skipped."""
    report = yield
    if report.failed and call.excinfo and _comes_from_opencl(call.excinfo.value) and "opencl" not in _usable_backends():
        report.outcome, report.longrepr = "skipped", (str(item.path), (item.location[1] or 0) + 1, NO_OPENCL)
    return _failed_if_required(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _failed_if_required((yield))


def _failed_if_required(report):
    """CI has OpenCL and ONNX, so there a test of either may be skipped only for want of a GPU."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2]
        if re.search("opencl|onnx", f"{report.nodeid} {reason}", re.IGNORECASE) and "GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"this test must not be skipped in CI: {reason}"
    return report


@pytest.fixture(params=["numpy", "llvm", "opencl", "cuda"])
def backend(request):
    """Runs a test with each backend forced."""
    missing = {"opencl": NO_OPENCL, "cuda": "needs an NVIDIA GPU"}.get(request.param)
    if missing and request.param not in _usable_backends():
        pytest.skip(missing)
    with rs.config(backend=request.param):
        yield request.param


@pytest.fixture
def without_compiling():
    """For tests of argument rules, whose many small calls would each wait for a kernel."""
    with rs.config(backend="numpy"):
        yield


@pytest.fixture
def on_llvm():
    with rs.config(backend="llvm"):
        yield
