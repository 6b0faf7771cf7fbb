import pytest

import restride as rs
from tests.real import numpy_cases, report
from tests.real.case import SMALL

# Importing librosa for the first time makes Numba compile for most of a minute, so its cases wait for --large.
QUICK = [case for case in numpy_cases.CASES if case not in numpy_cases.LIBROSA]
SLOW = [pytest.param(case, marks=pytest.mark.large) for case in numpy_cases.LIBROSA]


@pytest.mark.parametrize("case", QUICK + SLOW, ids=lambda case: case.name)
def test_a_library_function_gives_its_plain_result(case):
    with rs.config(backend="llvm"):
        report.check(numpy_cases, case, [SMALL] * 3)
    report.check(numpy_cases, case)


def test_nine_in_ten_fusible_functions_fuse_whole(without_compiling):
    fusions = {case.name: report.fusion(numpy_cases, case) for case in QUICK if case.fusible}
    broken = {name: fusion for name, fusion in fusions.items() if fusion.kind != "whole"}
    assert len(broken) <= len(fusions) / 10, broken
