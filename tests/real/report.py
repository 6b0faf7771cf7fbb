"""How each real function fares under `rs.fuse`, and the shares: `python -m tests.real.report numpy`."""

import argparse
import functools
import importlib
import traceback
import warnings

import restride as rs
from tests.real.case import SMALL
from tests.support.differential import how_it_fuses

SIZES = [SMALL, SMALL, SMALL, (16, 40)]
"""One call traces, two replay, and one meets a new shape."""


def check(suite, case, sizes=SIZES):
    with warnings.catch_warnings(action="ignore"):
        if not case.raises:  # A case that a new release of its library refuses would pass and show nothing.
            suite.load(case)(*suite.arguments(case, sizes[-1], 0), **case.options)
        suite.check(case, functools.partial(rs.fuse, **suite.FUSE_OPTIONS), sizes)


def fusion(suite, case):
    return how_it_fuses(suite.load(case), suite.arguments(case, SMALL, 0), case.options, **suite.FUSE_OPTIONS)


def _share(label, flags):
    print(f"{label}: {sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.0%})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", nargs="?", choices=["numpy", "torch"], default="numpy")
    parser.add_argument("--backend", default="llvm", help="with `auto`, small calls may run as the plain function")
    parser.add_argument("--only", nargs="+", help="parts of the names of cases")
    parser.add_argument("--tracebacks", action="store_true")
    options = parser.parse_args()
    suite = importlib.import_module(f"tests.real.{options.suite}_cases")
    cases = [case for case in suite.CASES if not options.only or any(part in case.name for part in options.only)]
    right, whole = [], []
    with rs.config(backend=options.backend):
        for case in cases:
            fault = ""
            try:
                check(suite, case)
            except Exception as error:
                fault = str(error) or repr(error)
                if options.tracebacks:
                    traceback.print_exc()
            how = fusion(suite, case)
            right.append(not fault)
            whole.append(not fault and how.kind == "whole")
            verdict = f"{'WRONG' if fault else 'right'} {how.kind:7} {'fusible' if case.fusible else 'mixed':7}"
            print(f"{case.name:48} {verdict} {' '.join((fault or how.reason).split())[:200]}", flush=True)
    _share("\nRight", right)
    _share("Fused whole", whole)
    _share("Fused whole, of those labelled fusible", [flag for flag, case in zip(whole, cases) if case.fusible])


if __name__ == "__main__":
    main()
