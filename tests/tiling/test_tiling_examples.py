"""The examples check their own results. They run as users run them, each in a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*arguments, cwd):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT / "src"), str(ROOT)])}
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_tiled_filter(tmp_path):
    assert "seams" in run(ROOT / "examples/tiled_filter.py", cwd=tmp_path)
    assert (tmp_path / "tiled_filter.jpg").stat().st_size > 10_000


def test_stft(tmp_path):
    assert "101 frames" in run(ROOT / "examples/stft.py", cwd=tmp_path)


def test_dask_job(tmp_path):
    assert "shape=(500, 700)" in run(ROOT / "examples/dask_job.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("name", "made"),
    [
        pytest.param("brain_volume", "labels.nii.gz", marks=pytest.mark.large),
        ("tissue_slide", "stain.zarr"),
        ("climate_grid", "smooth.nc"),
    ],
)
def test_public_files(tmp_path, name, made):
    assert made in run(ROOT / f"examples/{name}.py", cwd=tmp_path)
    assert (tmp_path / made).exists()


@pytest.mark.large
def test_the_benchmark_runs_at_a_small_size(tmp_path):
    assert "MONAI" in run("-m", "benchmarks.tiling", "--small", cwd=tmp_path)
