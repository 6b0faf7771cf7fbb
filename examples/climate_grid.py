"""Smooth sea surface temperatures on a labelled grid that wraps in longitude, and keep land missing.

python examples/climate_grid.py

The grid is the Met Office's OSTIA analysis of the tropics, which comes with iris-sample-data.
"""

from pathlib import Path

import iris_sample_data
import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

import restride as rs

RADIUS, MONTHS, COLUMNS = 6, 12, 128


def smooth(batch):
    """The mean of the sea along each parallel. It knows nothing of the wrap, so it is wrong near a tile's ends."""
    padded = np.pad(batch, [(0, 0)] * (batch.ndim - 1) + [(RADIUS, RADIUS)], constant_values=np.nan)
    near = sliding_window_view(padded, 2 * RADIUS + 1, -1)
    mean = np.nansum(near, -1) / np.isfinite(near).sum(-1, dtype=np.float32).clip(min=1)
    return np.where(np.isnan(batch), batch, mean)


with xr.open_dataset(Path(iris_sample_data.path, "ostia_monthly.nc")) as file:
    sea = file["surface_temperature"]
    # Tiles go all the way round, and the margin discards their wrong cells, at the date line as anywhere else.
    tiles = {"window": (MONTHS, COLUMNS), "overlap": (0, 2 * RADIUS), "margin": (0, RADIUS)}
    result = rs.map_tiles(smooth, sea, axis=("time", "longitude"), mode=("edge", "wrap"), **tiles)
    result.assign_attrs(units=sea.units).to_netcdf("smooth.nc")

    around = xr.concat([sea.roll(longitude=shift) for shift in range(-RADIUS, RADIUS + 1)], "shift")
    xr.testing.assert_allclose(result, around.mean("shift").where(sea.notnull()), rtol=1e-6)
print(f"smooth.nc has {dict(result.sizes)}, and {result.isnull().mean().item():.0%} of it is land")
