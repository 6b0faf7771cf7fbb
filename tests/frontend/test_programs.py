import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import restride as rs
from tests.support import differential, programs, sizeless, torch_programs, torch_sizeless, torch_ways

EXAMPLES = {
    programs: {"numpy": 60, "llvm": 10, "opencl": 2, "cuda": 18},
    torch_programs: {"numpy": 16, "llvm": 5, "opencl": 1, "cuda": 12},
    sizeless: {"numpy": 3, "llvm": 3, "opencl": 1, "cuda": 3},
    torch_sizeless: {"numpy": 3, "llvm": 2, "opencl": 1, "cuda": 3},
}


@pytest.mark.parametrize("fuzzer", EXAMPLES, ids=["arrays", "tensors", "sizes", "tensor sizes"])
def test_whole_programs_equal_their_plain_selves(fuzzer, backend, scale):
    @settings(max_examples=EXAMPLES[fuzzer][backend] * scale)
    @given(st.integers(0, 2**31))
    def check(seed):
        fuzzer.check_program(seed)

    check()


@pytest.mark.parametrize(
    ("fuzzer", "way", "count"),
    [
        (torch_programs, "replayed", 40),
        (torch_programs, "planned", 24),
        (torch_programs, "compiled", 4),
        (torch_sizeless, "replayed", 6),
        (torch_sizeless, "planned", 4),
    ],
    ids=lambda part: getattr(part, "__name__", None),
)
def test_pytorch_programs_under_default_settings(fuzzer, way, count, scale):
    with torch_ways.captured(way) as counts:
        for seed in range(count * scale):
            fuzzer.check_program(seed)
    assert counts["replays" if way == "replayed" else "kernels"] >= count


def test_whole_programs_on_new_sizes(on_llvm, scale):
    @settings(max_examples=8 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        programs.check_program(seed, new_sizes=True)

    check()


def through_a_view_of_a_scalar(a):
    total = a.sum()
    total.reshape(-1)[...] = 5
    np.add(total[...], 1, out=total[...])
    return total


def spread_in_place(a):
    a[::2] = a[:5]
    return a + 0


def packed_in_place(a):
    a[:5] = a[::2]
    return a + 0


def unused_index_out_of_bounds(a):
    a[[-10, 3]]
    return a + 0


def scalar_copied_onto_itself(a):
    np.copyto(first := a[0], first)
    return a + 0


@pytest.mark.filterwarnings("ignore::restride.FusionWarning")
@pytest.mark.parametrize(
    "function",
    [
        through_a_view_of_a_scalar,
        spread_in_place,
        packed_in_place,
        unused_index_out_of_bounds,
        scalar_copied_onto_itself,
    ],
)
def test_programs_that_the_fuzzer_found(function, without_compiling):
    differential.compare(rs.fuse(function), function, lambda seed: [np.arange(9) + seed], range(2))
