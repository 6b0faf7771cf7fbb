"""Segment a brain scan from NIfTI to NIfTI with its affine kept, and check the result against MONAI.

python examples/brain_volume.py [scan.nii.gz]

The default scan comes with nibabel. It is big-endian, and in Fortran order as NIfTI always is.
"""

import sys
from pathlib import Path

import nibabel
import numpy as np
import torch
from monai.inferers import sliding_window_inference
from nibabel.testing import data_path

import restride as rs

WINDOW, CLASSES = (16, 16, 16), 4


def network(volumes):
    """Stands in for a trained one: it scores how near each voxel is to four levels of its tile's intensity."""
    smooth = torch.nn.functional.avg_pool3d(volumes, 3, 1, 1)
    levels = torch.linspace(-1.5, 1.5, CLASSES).view(-1, 1, 1, 1)
    return (-((torch.nn.functional.instance_norm(smooth) - levels) ** 2)).softmax(1)


def model(batch):
    """The file has no axis of channels, so the scores get a last one of their own."""
    return {"scores": network(torch.from_numpy(batch).float()[:, None]).movedim(1, -1)}


scan = nibabel.load(sys.argv[1] if len(sys.argv) > 1 else Path(data_path, "anatomical.nii"))
options = {"overlap": 0.5, "axis": (0, 1, 2), "weights": "gaussian", "batch_size": 4}
labels = rs.map_tiles(model, scan, WINDOW, finish=lambda s: s.argmax(-1).astype(np.uint8), **options)["scores"]
nibabel.save(nibabel.Nifti1Image(labels, scan.affine), "labels.nii.gz")

saved = nibabel.load("labels.nii.gz")
assert np.array_equal(saved.affine, scan.affine)
volume = torch.from_numpy(scan.get_fdata(dtype=np.float32))[None, None]
theirs = sliding_window_inference(volume, WINDOW, 4, network, overlap=0.5, mode="gaussian")[0].movedim(0, -1).numpy()
difference = np.abs(rs.map_tiles(model, scan, WINDOW, **options)["scores"] - theirs).max()
second, best = np.moveaxis(np.sort(theirs, -1)[..., -2:], -1, 0)
assert difference < 1e-5
assert (np.asarray(saved.dataobj) == theirs.argmax(-1))[best - second > 2e-5].all()
print(f"labels.nii.gz has {saved.shape} voxels; the scores are within {difference:.1e} of MONAI's")
