"""Plot how far the tropical sea is from its mean temperature, with xarray code that is fused as it stands.

python examples/sea_anomaly.py

The grid is the Met Office's OSTIA analysis of the tropics, which comes with iris-sample-data.
"""

from pathlib import Path

import iris_sample_data
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import restride as rs


def anomalies(sea):
    """A map for each month, smoothed over three, and the mean of each over the Niño 3.4 region."""
    departure = sea - sea.mean("time")
    departure = departure.where(abs(departure) < 3 * departure.std("time"))
    smooth = departure.rolling(time=3, center=True, min_periods=1).mean()
    region = smooth.sel(longitude=slice(190, 240))
    return smooth, region.weighted(np.cos(np.deg2rad(sea.latitude))).mean(("latitude", "longitude"))


sea = xr.load_dataset(Path(iris_sample_data.path, "ostia_monthly.nc"))["surface_temperature"]
fused = rs.fuse(anomalies)
maps, index = fused(sea)
for ours, plain in zip((maps, index), anomalies(sea)):
    xr.testing.assert_allclose(ours, plain, atol=1e-3)
print(str(fused.explain(sea)).partition("\n")[0])

figure, (top, bottom) = plt.subplots(2, figsize=(9, 5), layout="constrained")
warmest = maps.sel(time=index.idxmax())
warmest.plot(ax=top, cbar_kwargs={"label": "anomaly, K"})
top.set_title(f"{warmest.time.dt.strftime('%B %Y').item()}, the warmest month in the region")
index.plot(ax=bottom)
bottom.set(title="Niño 3.4", ylabel="anomaly, K")
figure.savefig("sea_anomaly.png")
print("wrote sea_anomaly.png")
