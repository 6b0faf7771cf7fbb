"""Several batches at once, and tiles that wait to be merged with the next."""

import random
import threading
import weakref

import numpy as np
import pytest
import tiled
import torch
from oracle import assert_same

import restride as rs
from restride.tiling import blocks, steps
from restride.tiling.ownership import is_unshared

X = np.random.default_rng(0).random((12, 24), np.float32)
OPTIONS = {"window": [4, 8], "overlap": [2, 4], "axis": [0, 1]}

pytestmark = pytest.mark.usefixtures("without_compiling")


def mirror(batch):
    return batch[..., ::-1] * 2


@pytest.fixture
def large_tiles(monkeypatch):
    monkeypatch.setattr(blocks, "_WORTH_A_CALL_BYTES", 0)


def test_random_cases_merged_stride_by_stride(large_tiles, scale):
    for seed in range(40 * scale):
        rng = random.Random(seed)
        fn, x, options, expected = tiled.random_case(rng)
        if x.size and rng.random() < 0.3:
            options["where"] = np.random.default_rng(seed).random([x.shape[a] for a in options["axis"]]) < 0.1
            expected = tiled.map_tiles(fn, x, **options)
        options |= {"batch_size": rng.choice([1, 3]), "workers": rng.choice([1, 1, 3])}
        result = rs.map_tiles(fn, x, out=np.ones_like(expected), **options)
        assert_same(result, expected, (x.shape, options))


def test_workers_run_at_once_and_may_each_reuse_a_buffer(large_tiles):
    together, own, threads = threading.Barrier(2, timeout=30), threading.local(), threading.active_count()

    def model(batch, starts):
        if starts.tolist() in ([[0, 4]], [[0, 8]]):
            together.wait()
        own.buffer = getattr(own, "buffer", np.empty_like(batch))
        own.buffer[...] = mirror(batch)
        return own.buffer

    assert_same(rs.map_tiles(model, X, workers=2, positions=True, **OPTIONS), tiled.map_tiles(mirror, X, **OPTIONS))
    assert threading.active_count() == threads


def test_workers_keep_the_callers_modes_and_report_errors():
    def model(batch):
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
        assert np.geterr()["divide"] == "raise"
        if batch[0, 0, 0] == X[6, 8]:
            raise KeyError("mine")
        return batch

    reported = pytest.raises(KeyError, match=r"position \(6, 8\)")
    with torch.inference_mode(), torch.autocast("cpu"), np.errstate(divide="raise"), reported:
        rs.map_tiles(model, torch.from_numpy(X), workers=3, **OPTIONS)
    with pytest.raises(rs.ShapeError, match="workers"):
        rs.map_tiles(mirror, X, workers=0, **OPTIONS)


@pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
def test_new_results_share_a_pass_and_reused_ones_do_not(large_tiles, monkeypatch, wrap):
    passes, run = [], steps.Step.run_on_host
    monkeypatch.setattr(steps.Step, "run_on_host", lambda *args: passes.append(1) or run(*args))
    buffer, counts = wrap(np.empty((1, 4, 8), np.float32)), []

    def reusing(batch):
        buffer[...] = batch * batch.max()
        return buffer[...]

    for model in (lambda batch: batch * batch.max(), reusing):
        passes.clear()
        result = rs.map_tiles(model, wrap(X), finish=abs, **OPTIONS)
        assert_same(np.asarray(result), tiled.map_tiles(lambda b: b * b.max(), X, **OPTIONS))
        counts.append(len(passes))
    assert counts == [5 * 2 * 6, 5 * 2 * 5 * 2]


def test_only_memory_that_nothing_else_reaches_is_unshared():
    array, tensor, storage = np.empty(4), torch.empty(4), torch.empty(4).untyped_storage()
    shared = [array[1:], np.frombuffer(bytearray(8)), np.empty(4), torch.empty(4), tensor.detach(), tensor[1:]]
    shared += [torch.from_numpy(array), torch.empty(0).set_(storage), torch.empty(4), torch.empty(4).share_memory_()]
    holders = [weakref.ref(shared[2]), weakref.ref(shared[3]), shared[8].numpy(), array, tensor]
    assert not any(is_unshared(arrays, at) for arrays in (shared, holders[3:]) for at in range(len(arrays)))
    fresh = [np.empty(4), np.empty((4, 4)).T, torch.empty(4)]
    assert [is_unshared(fresh, at) for at in range(3)] == [True] * 3
