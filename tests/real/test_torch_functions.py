import warnings

import pytest

import restride as rs
from tests.real import report, torch_cases
from tests.real.case import SMALL
from tests.support import torch_ways

# These compile for seconds. By default they run only in the ways that compile nothing.
SLOW = {"torchvision.SwinTransformer", "kornia.sobel", "timm.ResNet"}


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, id=case.name, marks=[pytest.mark.large] * (case.name in SLOW)) for case in torch_cases.CASES],
)
def test_a_library_function_gives_eager_results(case, on_llvm):
    report.check(torch_cases, case, [SMALL] * 3)


@pytest.mark.parametrize("case", torch_cases.CASES, ids=lambda case: case.name)
@pytest.mark.parametrize("way", ["replayed", "planned"])
def test_a_library_function_under_default_settings(case, way):
    with warnings.catch_warnings(action="ignore"), torch_ways.captured(way):
        torch_cases.check(case, rs.fuse, [SMALL] * 2)


def test_nine_in_ten_fusible_functions_fuse_whole(without_compiling):
    fusions = {case.name: report.fusion(torch_cases, case) for case in torch_cases.CASES if case.fusible}
    broken = {name: fusion for name, fusion in fusions.items() if fusion.kind != "whole"}
    assert len(broken) <= len(fusions) / 10, broken
