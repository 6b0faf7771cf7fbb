import functools
import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import restride as rs

# Tests that start Python again must find the same restride.
os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parents[1] / "src"), os.environ.get("PYTHONPATH", "")])

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--large", action="store_true", help="run the large data sets, and many more random cases")


def pytest_configure(config):
    config.addinivalue_line("markers", "large: runs only with --large")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--large"):
        items[:] = [item for item in items if "large" not in item.keywords]


@pytest.fixture(scope="session")
def scale(request):
    """How many times more random cases to run than by default."""
    return 20 if request.config.getoption("--large") else 1


@functools.cache
def _has_gpu():
    return "cuda" in rs.backends()


@pytest.fixture(params=["numpy", "llvm", "opencl", "cuda"])
def backend(request):
    """Runs a test with each backend forced. Only CUDA may be missing."""
    if request.param == "cuda" and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")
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
