"""Running a script as `python script.py` would, and giving the advice when the process ends."""

from __future__ import annotations

import atexit
import builtins
import functools
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType, TracebackType

from restride._support.system import is_first_process
from restride.advice import estimates, loading
from restride.advice.probes import probes
from restride.advice.rehearsal import stopwatch
from restride.frontend.reports import Report, open_reports


def run_with_advice(script: str, arguments: Sequence[str]) -> None:
    """The advice goes to standard error, after the script's threads and its own exit handlers have ended."""
    filename, folder, report = os.path.abspath(script), Path(script).resolve().parent, Report()
    main = ModuleType("__main__")
    vars(main).update(__loader__=SourceFileLoader("__main__", filename), __annotations__={}, __builtins__=builtins)
    vars(main).update(__file__=filename, __cached__=None)
    sys.modules["__main__"], sys.argv[:] = main, [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), loading.ProbingFinder(folder))
    open_reports.append(report)
    atexit.register(_print_advice, report, stopwatch.now(), os.getcwd(), os.dup(2))
    try:
        exec(loading.compiled(Path(filename).read_bytes(), filename), vars(main))
    except (Exception, KeyboardInterrupt):
        sys.excepthook = functools.partial(_show_failure, sys.excepthook)
        raise


def _show_failure(hook: Callable[..., object], kind: type, error: BaseException, _: object) -> None:
    """With the script's frames alone, also in the errors that led to it."""
    errors = [error]
    for each in errors:
        each.__traceback__ = _without_own_frames(each.__traceback__)
        causes = each.__cause__, each.__context__, *(each.exceptions if isinstance(each, BaseExceptionGroup) else ())
        errors += [cause for cause in causes if cause is not None and all(cause is not known for known in errors)]
    hook(kind, error, error.__traceback__)


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback is not None:
        module = getattr(traceback.tb_frame.f_globals.get("__spec__"), "name", "")
        if not (module.startswith("restride.") or (module in ("runpy", "ast") and not kept)):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _print_advice(report: Report, start: float, folder: str, errors: int) -> None:
    """The script may have left the working `folder`, and replaced or closed the stream of which `errors` is a copy."""
    if not is_first_process():
        return
    parts = [estimates.advice(probes, stopwatch.now() - start, folder)]
    if report.rows:
        parts.append(f"restride: what is fused already\n\n{report}")
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", True):
            stream.flush()
    with open(errors, "w", errors="backslashreplace") as file:
        print("", *parts, sep="\n", file=file)
