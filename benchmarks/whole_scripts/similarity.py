"""scikit-image's structural similarity of compressed photos."""

import io

import numpy as np
from PIL import Image
from skimage import color, data, metrics


def compressed(photo, quality):
    file = io.BytesIO()
    Image.fromarray(photo).save(file, "JPEG", quality=quality)
    return np.asarray(Image.open(file))


def score(photo, other):
    return metrics.structural_similarity(color.rgb2gray(photo), color.rgb2gray(other), data_range=1)


photo = data.hubble_deep_field()
for quality in range(30, 90):
    print(quality, round(score(photo, compressed(photo, quality)), 4))
