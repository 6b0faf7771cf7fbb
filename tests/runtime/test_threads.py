"""Unless told otherwise, a call uses no more threads than the program around it allows."""

import os

import pytest
import threadpoolctl
import torch

import restride as rs
from restride.runtime import current_settings, threads
from restride.runtime.settings import thread_count


def count():
    return thread_count(current_settings())


@pytest.fixture
def four_threads(monkeypatch):
    """As on a machine of eight CPUs, whose libraries are all set to four."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    monkeypatch.setattr(threads, "_quota", tuple)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = torch.get_num_threads()
    with threadpoolctl.threadpool_limits(4):
        yield
    torch.set_num_threads(before)


def test_pytorchs_limit(four_threads):
    for limit in (1, 2):
        torch.set_num_threads(limit)
        assert count() == limit
    with rs.config(threads=6):
        assert count() == 6


@pytest.mark.parametrize("kind", [None, "blas", "openmp"])
def test_threadpoolctls_limit(four_threads, kind):
    torch.set_num_threads(2)
    with threadpoolctl.threadpool_limits(1, kind):
        assert count() == 1
    assert count() == 2


def test_the_containers_quota(four_threads, monkeypatch):
    monkeypatch.setattr(threads, "_quota", lambda: (3, 1))
    assert count() == 1


def test_a_data_loader_worker_has_one_thread():
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, multiprocessing_context="fork", collate_fn=lambda _: count()
    )
    assert list(loader) == [1]


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/pod/box", {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "5000 100000"}, [1]),
        ("0::/seen/from/the/host", {"cpu.max": "400000 100000"}, [4]),
        (
            "3:cpuset:/\n2:cpu,cpuacct:/a",
            {"cpu,cpuacct/cpu.cfs_quota_us": "30", "cpu,cpuacct/cpu.cfs_period_us": "10"},
            [3],
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "10"}, []),
        (None, {}, []),
    ],
)
def test_quotas_are_read_from_control_groups(tmp_path, membership, files, expected):
    for name, text in (files | ({"membership": membership} if membership else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert list(threads.cpu_quotas(tmp_path / "membership", tmp_path)) == expected
