"""The examples check their own results. Most run in this process, which has imported their libraries already."""

import functools
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def output_of(tmp_path, monkeypatch, capsys):
    """Runs an example as a script, in `tmp_path`."""

    def run(name):
        path = str(ROOT / f"examples/{name}.py")
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [path])
        runpy.run_path(path, run_name="__main__")
        return capsys.readouterr().out

    return run


def output_of_process(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tiled_filter(output_of, tmp_path):
    assert "seams" in output_of("tiled_filter")
    assert (tmp_path / "tiled_filter.jpg").stat().st_size > 10_000


def test_stft(output_of):
    assert "101 frames" in output_of("stft")


def test_dask_job_on_threads(output_of, monkeypatch):
    import distributed

    in_this_process = functools.partial(distributed.LocalCluster, processes=False, protocol="tcp://")
    monkeypatch.setattr(distributed, "LocalCluster", in_this_process)
    assert "shape=(500, 700)" in output_of("dask_job")


@pytest.mark.large
def test_dask_job_on_processes(tmp_path):
    assert "shape=(500, 700)" in output_of_process(ROOT / "examples/dask_job.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "made"),
    [
        pytest.param("brain_volume", "labels.nii.gz", marks=pytest.mark.large),
        ("tissue_slide", "stain.zarr"),
        ("climate_grid", "smooth.nc"),
    ],
)
def test_public_files(output_of, tmp_path, name, made):
    assert made in output_of(name)
    assert (tmp_path / made).exists()


@pytest.mark.large
def test_the_benchmark_runs_at_a_small_size(tmp_path):
    jobs = ["gaussian", "argmax", "blend", "disk", "overlap", "crops"]
    assert "MONAI" in output_of_process("-m", "benchmarks.tiling", "--small", "--only", *jobs, cwd=tmp_path)
