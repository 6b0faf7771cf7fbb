"""What plans look like: passes, temporaries and their reasons."""

import numpy as np
import oracle
import pytest
from oracle import assert_same

import restride as rs
from benchmarks import jobs, libraries
from restride.plan.verify import verify
from tests.support.fusing import fuse_to_new


def no_memory(shape, dtype=np.float32):
    return np.broadcast_to(np.zeros((), dtype), shape)


@pytest.mark.parametrize("job", jobs.standard() + jobs.gradient() + jobs.awkward(), ids=lambda job: job.name)
def test_each_benchmark_job_is_one_pass(job):
    function, x = job.build(libraries.Restride()), np.empty(job.shape, job.dtype)
    plan = function(rs.lazy(x)).explain() if job.name == "slice_gradient" else fuse_to_new(function).explain(x)
    assert (plan.passes, plan.scratch_bytes) == (1, 0)


@pytest.mark.parametrize("job", jobs.cached(), ids=lambda job: job.name)
@pytest.mark.opencl_cases(3)
def test_each_benchmark_job_equals_numpy(job, backend):
    x = (job.input() * 50).round().astype(job.dtype)
    assert_same(fuse_to_new(job.build(libraries.Restride()))(x), job.build(libraries.NumPy())(x))


def coprime(x):
    return x.T.reshape(x.shape).T


@pytest.mark.parametrize("side", [1000, 100_000, 10_000_000])
def test_a_chain_that_breaks_boxes_gets_a_temporary_and_says_why(side):
    plan = coprime(rs.lazy(no_memory((side, side + 1)))).explain()
    assert plan.passes == 2
    assert plan.boxes == 2
    assert plan.scratch_bytes == 4 * side * (side + 1)
    assert "transpose is stored because reading it in place would take more than 400 boxes" in str(plan)


@pytest.mark.opencl_cases(0)
def test_chains_that_break_boxes_give_the_right_result(backend):
    x = np.arange(500 * 501, dtype=np.int32).reshape(500, 501)
    assert_same(fuse_to_new(coprime)(x), coprime(x))
    frames = rs.unfold(x.reshape(-1)[:9000], 400, 160, padding=200, mode="reflect")
    assert_same(frames, oracle.unfold(x.reshape(-1)[:9000], [400], [160], [1], [(200, 200)], [0], mode="reflect"))
    assert_same(rs.fold(x, 1000), oracle.fold(x, [1000], [1], [1], [(0, 0)], [0]))


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: rs.unfold(x, (7, 7), padding=3), (8, 224, 224)),
        (lambda x: rs.unfold(x, 400, 160, padding=200, mode="reflect"), (4, 160_000)),
        (lambda x: rs.fold(x, 10**6 + 1023), (10**6, 1024)),
        (lambda x: rs.fold(x, (224, 224), padding=3), (8, 224, 224, 7, 7)),
        (lambda x: rs.fold(x, (200,) * 3, 32, edge="shift"), (6, 6, 6, 64, 64, 64)),
        (lambda x: x.T.reshape(x.shape) * 2, (1000, 1001)),
    ],
)
def test_harder_chains_are_still_one_pass(function, shape):
    assert fuse_to_new(function).explain(np.empty(shape, np.uint8)).passes == 1


def test_a_temporary_covers_only_what_is_needed():
    x = rs.lazy(no_memory((10**6, 1000, 1001)))
    part = x.swapaxes(1, 2).reshape(x.shape).swapaxes(1, 2)[77]
    assert part.explain().scratch_bytes == 4 * 1000 * 1001


def test_explain_counts_bytes():
    plan = fuse_to_new(lambda x: np.pad(x[::2], 1).astype(np.float64)).explain(np.ones((10, 6), np.float32))
    assert (plan.bytes_read, plan.bytes_written, plan.backend) == (5 * 6 * 4, 7 * 8 * 8, "numpy")
    assert "1 pass on numpy, 5 boxes: reads 120 B, writes 448 B" in str(plan)


def test_a_long_sum_is_accurate():
    gradient = np.full((2, 3_000_000), 0.1, np.float32)
    (total,) = rs.vjp(lambda x: rs.broadcast_to(x, gradient.shape), np.ones((2, 1), np.float32))[1](gradient)
    np.testing.assert_allclose(total, 300_000, rtol=1e-6)


@pytest.mark.parametrize("damage", [{"offset": 4}, {"strides": (-4,)}])
def test_a_plan_that_leaves_its_buffer_is_not_run(damage):
    plan = fuse_to_new(lambda x: x * 2).explain(np.ones(9, np.float32))._plan
    (box,) = plan.stages[0].boxes
    box = box._replace(reads=(box.reads[0]._replace(**damage), *box.reads[1:]))
    verify(plan)
    with pytest.raises(AssertionError, match="leaves its buffer"):
        verify(plan._replace(stages=(plan.stages[0]._replace(boxes=(box,)),)))


@pytest.mark.parametrize("side", [3, 5, 7])
def test_a_stencil_over_a_pad_is_one_pass(side):
    def stencil(x):
        padded = np.pad(x, side // 2, constant_values=3)
        return sum(padded[i : i + 20, j : j + 30] for i in range(side) for j in range(side))

    x, fused = np.arange(600).reshape(20, 30), fuse_to_new(stencil)
    assert fused.explain(x).passes == 1
    assert_same(fused(x), stencil(x))
