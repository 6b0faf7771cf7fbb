"""Segment a Zarr image into another, on a Dask cluster of two worker processes."""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import zarr
from distributed import Client, LocalCluster

import restride as rs


@rs.fuse
def prepare(image):
    """Channels first, scaled, and padded by what the model crops. Each chunk of this is one task."""
    return np.pad(image.transpose(2, 0, 1).astype(np.float32) / 255, ((0, 0), (1, 1), (1, 1)), "reflect")


def model(tiles):
    """A valid 3 x 3 convolution, whose three channels stand for the scores of three classes."""
    height, width = tiles.shape[-2:]
    return sum(tiles[..., i : height - 2 + i, j : width - 2 + j] for i in range(3) for j in range(3))


def label(scores):
    return scores.argmax(0).astype(np.uint8)


def main():
    image = np.random.default_rng(0).integers(0, 256, (500, 700, 3), np.uint8)
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder, "image.zarr"), Path(folder, "labels.zarr")
        zarr.create_array(source, data=image, chunks=(256, 256, 3))

        scaled = prepare(da.from_zarr(source))
        labels = rs.map_tiles(model, scaled, (130, 130), overlap=2, margin=1, reduce="last", finish=label)
        print(labels)  # nothing has been read yet

        cluster = LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
        with cluster, Client(cluster):
            labels.to_zarr(target)
        np.testing.assert_array_equal(zarr.open_array(target)[...], label(model(prepare(image))))


if __name__ == "__main__":
    main()
