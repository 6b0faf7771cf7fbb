"""Running a script as `python script.py` would, and giving the advice when the process ends."""

from __future__ import annotations

import atexit
import builtins
import os
import sys
from collections.abc import Sequence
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
    vars(main).update(__file__=filename, __builtins__=builtins, __loader__=SourceFileLoader("__main__", filename))
    sys.modules["__main__"], sys.argv[:] = main, [script, *arguments]
    if not sys.flags.safe_path:
        sys.path[0] = str(folder)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), loading.ProbingFinder(folder))
    open_reports.append(report)
    atexit.register(_print_advice, report, stopwatch.now(), os.dup(2))
    try:
        exec(loading.compiled(Path(filename).read_bytes(), filename), vars(main))
    except Exception as error:
        error.__traceback__ = None if type(error) is SyntaxError else _without_own_frames(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)


def _without_own_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept = []
    while traceback is not None:
        if not str(traceback.tb_frame.f_globals.get("__name__")).startswith("restride."):
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback


def _print_advice(report: Report, start: float, errors: int) -> None:
    """`errors` is a descriptor of standard error, which the script may have replaced or closed."""
    if not is_first_process():
        return
    parts = [estimates.advice(probes, stopwatch.now() - start)]
    if report.rows:
        parts.append(f"restride: what is fused already\n\n{report}")
    for stream in (sys.stdout, sys.stderr):
        if not getattr(stream, "closed", True):
            stream.flush()
    with open(errors, "w", errors="backslashreplace") as file:
        print("", *parts, sep="\n", file=file)
