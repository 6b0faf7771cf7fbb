"""`fork` while the compiler's thread is at work."""

import os
import subprocess
import sys

import pytest

WHILE_THE_COMPILER_IS_IMPORTED = """
import os, sys, threading
import numpy as np, restride as rs
from restride._support import background

started, forking = threading.Event(), threading.Event()
os.register_at_fork(before=forking.set)  # it runs before restride's own

def compile_something():
    started.set()
    forking.wait()
    import restride.backend.llvm.jit

assert "restride.backend.llvm.jit" not in sys.modules
background.Task(compile_something)
started.wait()
child = os.fork()
with rs.config(backend="llvm"):
    assert rs.flip(np.arange(3)).tolist() == [2, 1, 0]
if child == 0:
    os._exit(0)
assert os.wait()[1] == 0
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_that_waits_for_the_compiler_to_be_imported():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", WHILE_THE_COMPILER_IS_IMPORTED]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
