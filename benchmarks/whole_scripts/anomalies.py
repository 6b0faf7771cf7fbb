"""Temperature anomalies of an ensemble, with xarray."""

import numpy as np
import xarray as xr


def member(random):
    values = random.random((60, 180, 360), np.float32) + 280
    return xr.DataArray(values, dims=("time", "lat", "lon"), coords={"lat": np.linspace(-89.5, 89.5, 180)})


def mean_anomaly(t):
    anomaly = t - t.mean("time")
    kept = anomaly.where(abs(anomaly) < 3 * anomaly.std("time"))
    return kept.weighted(np.cos(np.deg2rad(t.lat))).mean(("lat", "lon"))


random = np.random.default_rng(0)
for _ in range(80):
    mean_anomaly(member(random))
