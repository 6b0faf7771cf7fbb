"""The ways in which a fused call of PyTorch code can go."""

import collections
import contextlib

import pytest

import restride as rs
from restride.frontend.log import programs
from restride.frontend.torch import capture, history, repeats, tape
from restride.runtime import current_settings
from tests.support import capturing

DEFAULT_WAYS = ("replayed", "planned", "compiled")
"""Under default settings, lines run in PyTorch, as a plan on the NumPy backend, or as a compiled kernel."""

_add, _replay, _settle = tape.Tape.add, tape.Tape.replay, programs.Run._settle


@contextlib.contextmanager
def captured(way, *, small_is_large=True, poisons=True):
    """Every call is captured, and unfinished memory is poisoned. Any other `way` is a backend to force.

    Gives the counts of `lines`, `replays` and `kernels`.
    """
    counts = collections.Counter()

    def add(*args):
        counts["lines"] += 1
        results = _add(*args)
        for tensor in results if poisons else ():
            tensor.untyped_storage().fill_(0x5B)
        return results

    def counted(name, method):
        def count(*args):
            counts[name] += 1
            return method(*args)

        return count

    with (
        capturing.captured("tiny" if small_is_large else "default"),
        pytest.MonkeyPatch.context() as patch,
        rs.config(backend="auto" if way in DEFAULT_WAYS else way),
    ):
        patch.setattr(tape.Tape, "add", add)
        patch.setattr(tape.Tape, "replay", counted("replays", _replay))
        patch.setattr(programs.Run, "_settle", counted("kernels", _settle))
        for module in (capture, repeats) if small_is_large else ():
            patch.setattr(module, "LARGE_TENSOR", 4)
        patch.setattr(programs.Program, "is_slower", way == "replayed")
        patch.setattr(programs.Family, "is_slower", True)
        patch.setattr(programs.Run, "_is_worth_own_kernel", lambda run: way != "replayed" and not run.program.refusal)
        patch.setattr(programs.Run, "_start", _plan_now if way == "planned" else _compile_now)
        if way == "planned":
            patch.setattr(history, "current_settings", lambda: current_settings()._replace(backend="numpy"))
        yield counts


def _plan_now(run, timing, work, account):
    run._settings = run._settings._replace(backend="numpy")
    run.kernel()


def _compile_now(run, timing, work, account):
    with contextlib.suppress(*programs._CANNOT_BE_FUSED):
        work()
