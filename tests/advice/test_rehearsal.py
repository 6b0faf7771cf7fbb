"""A rehearsed call is the plain one, though a kernel is tried at each of its flushes."""

import capturing
import effects
import pytest

import restride as rs
from restride.advice import probes, rehearsal
from restride.frontend.wrappers import wrapped


@pytest.fixture(autouse=True)
def probes_for_fuse(monkeypatch):
    monkeypatch.setattr(rehearsal.Chain, "is_due", True)
    monkeypatch.setattr(rs, "fuse", lambda function: wrapped(function, probes.Probe("f")))


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    capturing.check_script(effects.program(seed), "tiny", calls=2)


def test_work_whose_results_are_all_dropped():
    capturing.check_script("def f(a, b):\n    a * 2 + b\n    return 1", "default")


def test_a_backend_that_is_named_inside_is_not_used():
    source = "import restride\ndef f(a, b):\n    with restride.config(backend='cuda'):\n        return a * 2 + b"
    capturing.check_script(source, "default")
