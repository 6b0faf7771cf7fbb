"""NumPy functions of public libraries, chosen for being useful. Nothing here knows restride."""

import numpy as np

from tests.real.case import fusible, made_with, mixed
from tests.support import differential

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Data:
    """Random arrays of the kinds that users hold, at one size."""

    def __init__(self, size, seed):
        self.rows, self.columns = size
        self.cells = self.rows * self.columns
        self.generator = np.random.default_rng(seed)

    def uniform(self, *shape, dtype=np.float32):
        return self.generator.random(shape, dtype)

    def normal(self, *shape, dtype=np.float32):
        return self.generator.standard_normal(shape, dtype)

    def integers(self, below, *shape, dtype=np.int64):
        return self.generator.integers(0, below, shape, dtype)

    def photo(self, channels=3):
        return self.integers(256, self.rows, self.columns, channels, dtype=np.uint8)

    def colour(self, channels=3):
        return self.uniform(self.rows, self.columns, channels)

    def grey(self):
        return self.uniform(self.rows, self.columns)

    def planes(self, count=3):
        return self.uniform(count, self.rows, self.columns)

    def labels(self, classes=5):
        return self.integers(classes, self.rows, self.columns)

    def table(self):
        return self.normal(self.rows, self.columns, dtype=np.float64)

    def audio(self, *channels):
        return self.uniform(*channels, self.cells) * 2 - 1

    def spectrum(self):
        return self.normal(self.rows, 2 * self.columns).view(np.complex64)

    def boxes(self):
        corners = self.uniform(self.cells // 4, 2) * 100
        return np.hstack([corners, corners + 1 + self.uniform(self.cells // 4, 2) * 50])

    def picture(self):
        from PIL import Image

        return Image.fromarray(self.photo())


def _with_gaps(x):
    return np.where(x > 1.5, np.nan, x)


SCIKIT_IMAGE = [
    fusible("skimage.util:img_as_float32", lambda d: [d.photo()]),
    mixed("skimage.util:img_as_ubyte", lambda d: [d.colour()]),
    mixed("skimage.util:img_as_ubyte", lambda d: [d.colour() * 2], raises=True, variant="out_of_range"),
    fusible("skimage.util:img_as_uint", lambda d: [d.photo()]),
    fusible("skimage.util:img_as_bool", lambda d: [d.grey()]),
    fusible("skimage.util:invert", lambda d: [d.photo()]),
    fusible("skimage.util:crop", lambda d: [d.photo(), ((2, 3), (4, 1), (0, 0))], copy=True),
    fusible("skimage.util:montage", lambda d: [d.planes(5)], padding_width=2, rounds=True),
    fusible("skimage.util:view_as_blocks", lambda d: [d.grey(), (4, 4)]),
    fusible("skimage.util:view_as_windows", lambda d: [d.grey(), (4, 4)], step=2),
    fusible("skimage.util:compare_images", lambda d: [d.grey(), d.grey()], method="diff"),
    fusible("skimage.util:compare_images", lambda d: [d.grey(), d.grey()], method="checkerboard", variant="board"),
    mixed("skimage.util:random_noise", lambda d: [d.grey()], rng=3, rounds=True),
    mixed("skimage.color:rgb2gray", lambda d: [d.photo()], rounds=True),
    fusible("skimage.color:gray2rgb", lambda d: [d.grey()]),
    fusible("skimage.color:gray2rgba", lambda d: [d.grey()]),
    fusible("skimage.color:rgba2rgb", lambda d: [d.photo(4)]),
    mixed("skimage.color:rgb2hsv", lambda d: [d.photo()]),
    mixed("skimage.color:hsv2rgb", lambda d: [d.colour()]),
    mixed("skimage.color:rgb2lab", lambda d: [d.colour()], rounds=True),
    mixed("skimage.color:rgb2ycbcr", lambda d: [d.photo()], rounds=True),
    mixed("skimage.exposure:rescale_intensity", lambda d: [d.grey()]),
    fusible("skimage.exposure:rescale_intensity", lambda d: [d.photo()], in_range=(20, 200), variant="range"),
    fusible("skimage.exposure:adjust_gamma", lambda d: [d.photo(), 0.8]),
    mixed("skimage.exposure:adjust_log", lambda d: [d.grey()], rounds=True),
    mixed("skimage.exposure:adjust_sigmoid", lambda d: [d.grey()], rounds=True),
    mixed("skimage.exposure:equalize_hist", lambda d: [d.grey()], rounds=True),
    fusible("skimage.measure:block_reduce", lambda d: [d.grey(), (3, 5), np.max]),
    fusible("skimage.transform:downscale_local_mean", lambda d: [d.colour(), (2, 2, 1)], rounds=True),
    mixed("skimage.transform:integral_image", lambda d: [d.labels()]),
    mixed("skimage.transform:resize", lambda d: [d.grey(), (16, 16)], rounds=True),
    mixed("skimage.filters:sobel", lambda d: [d.grey()], rounds=True),
    mixed("skimage.filters:unsharp_mask", lambda d: [d.grey()], rounds=True),
    fusible("skimage.metrics:mean_squared_error", lambda d: [d.photo(), d.photo()], rounds=True),
    fusible("skimage.metrics:normalized_root_mse", lambda d: [d.grey(), d.grey()], rounds=True),
    fusible("skimage.metrics:peak_signal_noise_ratio", lambda d: [d.grey(), d.grey()], data_range=1, rounds=True),
    mixed("skimage.segmentation:clear_border", lambda d: [d.labels()]),
]

SCIKIT_LEARN = [
    fusible("sklearn.utils.extmath:softmax", lambda d: [d.table()], rounds=True),
    fusible("sklearn.utils.extmath:softmax", lambda d: [d.table()], copy=False, rounds=True, variant="in_place"),
    mixed("sklearn.utils.extmath:row_norms", lambda d: [d.table()], rounds=True),
    # These check that their input is finite, which is a branch on values.
    mixed("sklearn.feature_extraction.image:extract_patches_2d", lambda d: [d.grey(), (3, 3)]),
    mixed(
        "sklearn.feature_extraction.image:extract_patches_2d",
        lambda d: [d.grey(), (3, 3)],
        max_patches=9,
        variant="random",
    ),
    mixed("sklearn.preprocessing:binarize", lambda d: [d.table()], threshold=0.5),
    mixed("sklearn.preprocessing:normalize", lambda d: [d.table()], rounds=True),
    mixed("sklearn.preprocessing:scale", lambda d: [d.table()], rounds=True),
    mixed("sklearn.preprocessing:minmax_scale", lambda d: [d.table()], rounds=True),
    mixed("sklearn.preprocessing:add_dummy_feature", lambda d: [d.table()]),
    mixed("sklearn.metrics:mean_absolute_error", lambda d: [d.table(), d.table()], rounds=True),
    mixed("sklearn.metrics.pairwise:cosine_similarity", lambda d: [d.table(), d.table()], rounds=True),
]

SCIPY = [
    fusible("scipy.special:softmax", lambda d: [d.table()], axis=-1, rounds=True),
    fusible("scipy.special:log_softmax", lambda d: [d.table()], axis=-1, rounds=True),
    mixed("scipy.special:logsumexp", lambda d: [d.table()], axis=-1, rounds=True),
    fusible("scipy.linalg:toeplitz", lambda d: [d.normal(d.rows), d.normal(d.columns)]),
    fusible("scipy.linalg:hankel", lambda d: [d.normal(d.rows), d.normal(d.columns)]),
    fusible("scipy.linalg:circulant", lambda d: [d.normal(d.cells // 64, 8)]),
    fusible("scipy.linalg:block_diag", lambda d: [d.grey(), d.grey(), d.normal(2, 3)]),
    fusible("scipy.signal._arraytools:odd_ext", lambda d: [d.audio(2), 9]),
    fusible("scipy.signal._arraytools:even_ext", lambda d: [d.audio(2), 9]),
    fusible("scipy.signal._arraytools:const_ext", lambda d: [d.audio(2), 9]),
    fusible("scipy.signal:detrend", lambda d: [d.table()], type="constant", rounds=True),
    mixed("scipy.signal:argrelmax", lambda d: [d.audio()]),
    mixed("scipy.signal:hilbert", lambda d: [d.audio()], rounds=True),
    mixed("scipy.signal:fftconvolve", lambda d: [d.grey(), d.uniform(5, 5)], mode="same", rounds=True),
    fusible("scipy.spatial:minkowski_distance", lambda d: [d.table(), d.table()], rounds=True),
    fusible("scipy.integrate:trapezoid", lambda d: [d.table()], dx=0.5, rounds=True),
    mixed("scipy.integrate:cumulative_trapezoid", lambda d: [d.table()], rounds=True),
    mixed("scipy.cluster.vq:whiten", lambda d: [d.table()], rounds=True),
    mixed("scipy.stats:zscore", lambda d: [d.table()], rounds=True),
    mixed("scipy.ndimage:gaussian_filter", lambda d: [d.grey(), 1.5], rounds=True),
]

LIBROSA = [
    fusible("librosa:power_to_db", lambda d: [d.grey()], ref=np.max, rounds=True),
    fusible("librosa:amplitude_to_db", lambda d: [d.grey()], rounds=True),
    fusible("librosa:db_to_power", lambda d: [d.grey() * -80], rounds=True),
    fusible("librosa:magphase", lambda d: [d.spectrum()], rounds=True),
    fusible("librosa:hz_to_mel", lambda d: [d.grey() * 8000], htk=True, rounds=True),
    mixed("librosa:mel_to_hz", lambda d: [d.grey() * 40], rounds=True),
    mixed("librosa:to_mono", lambda d: [d.audio(2)], rounds=True),
    mixed("librosa:mu_compress", lambda d: [d.audio()], quantize=False, rounds=True),
    mixed("librosa:mu_expand", lambda d: [d.labels(256) - 128], rounds=True),
    fusible("librosa.util:frame", lambda d: [d.audio()], frame_length=64, hop_length=16),
    fusible("librosa.util:pad_center", lambda d: [d.uniform(d.cells // 40, 40)], size=64),
    fusible("librosa.util:fix_length", lambda d: [d.uniform(d.cells // 40, 40)], size=50, mode="edge"),
    fusible("librosa.util:stack", lambda d: [[d.audio(), d.audio()]]),
    mixed("librosa.util:normalize", lambda d: [d.grey()]),
    mixed("librosa.util:softmask", lambda d: [d.grey(), d.grey()], power=2),
]

TRANSFORMERS = [
    fusible("transformers.image_utils:to_numpy_array", lambda d: [d.picture()]),
    fusible("transformers.image_transforms:to_channel_dimension_format", lambda d: [d.photo(), "channels_first"]),
    fusible("transformers.image_transforms:rescale", lambda d: [d.photo(), 1 / 255]),
    fusible("transformers.image_transforms:normalize", lambda d: [d.planes(), MEAN, STD]),
    fusible("transformers.image_transforms:center_crop", lambda d: [d.photo(), (d.rows - 6, d.columns + 5)]),
    fusible("transformers.image_transforms:pad", lambda d: [d.photo(), ((1, 2), (3, 4))]),
    fusible("transformers.image_transforms:flip_channel_order", lambda d: [d.photo()], data_format="channels_first"),
    fusible("transformers.image_transforms:center_to_corners_format", lambda d: [d.boxes()]),
    fusible("transformers.image_transforms:corners_to_center_format", lambda d: [d.boxes()]),
    fusible("transformers.image_transforms:rgb_to_id", lambda d: [d.photo()]),
    fusible("transformers.image_transforms:id_to_rgb", lambda d: [d.labels(1 << 24)]),
    mixed("transformers.image_transforms:resize", lambda d: [d.photo(), (16, 16)]),
    fusible("transformers.audio_utils:power_to_db", lambda d: [d.grey()], db_range=20.0, rounds=True),
]

MONAI = [
    mixed("monai.transforms.utils:rescale_array", lambda d: [d.planes()]),
    mixed("monai.transforms.utils:generate_spatial_bounding_box", lambda d: [d.planes() - 0.99]),
    fusible("monai.transforms.utils:resize_center", lambda d: [d.grey(), d.rows + 4, d.columns - 4], inplace=False),
    fusible("monai.transforms.utils_pytorch_numpy_unification:moveaxis", lambda d: [d.colour(), -1, 0]),
    mixed("monai.transforms.utils_pytorch_numpy_unification:percentile", lambda d: [d.planes(), 95], rounds=True),
    mixed("monai.data.box_utils:box_area", lambda d: [d.boxes()]),
]

EINOPS = [
    fusible("einops:rearrange", lambda d: [d.colour(), "(h p) (w q) c -> (h w) (p q c)"], p=4, q=4),
    fusible("einops:rearrange", lambda d: [[d.colour(), d.colour()], "b h w c -> b c h w"], variant="list"),
    fusible("einops:repeat", lambda d: [d.grey(), "h w -> (h 2) (w 2) 3"]),
    fusible("einops:reduce", lambda d: [d.planes(), "c (h 2) (w 2) -> c h w", "max"]),
    fusible("einops:reduce", lambda d: [d.planes(), "c h w -> c 1 1", "mean"], rounds=True, variant="mean"),
    fusible("einops:pack", lambda d: [[d.colour(), d.grey()], "h w *"]),
    fusible("einops:unpack", lambda d: [d.colour(4), [[3], []], "h w *"]),
    mixed("einops:einsum", lambda d: [d.grey(), d.grey(), "i k, j k -> i j"], rounds=True),
]

NUMPY = [
    fusible("numpy:gradient", lambda d: [d.grey()]),
    fusible("numpy:diff", lambda d: [d.table()], n=2, prepend=0.0),
    fusible("numpy:ediff1d", lambda d: [d.audio()]),
    fusible("numpy:rot90", lambda d: [d.photo()]),
    fusible("numpy:roll", lambda d: [d.photo(), (3, -5), (0, 1)]),
    fusible("numpy:tile", lambda d: [d.grey(), (2, 2)]),
    fusible("numpy:kron", lambda d: [d.grey(), d.uniform(2, 2)]),
    fusible("numpy:outer", lambda d: [d.normal(d.rows), d.normal(d.columns)]),
    fusible("numpy:cross", lambda d: [d.colour(), d.colour()]),
    fusible("numpy:block", lambda d: [[[d.grey(), d.grey()], [d.grey(), d.grey()]]]),
    fusible("numpy:pad", lambda d: [d.grey(), 3, "linear_ramp"], rounds=True, variant="ramp"),
    fusible("numpy:pad", lambda d: [d.grey(), 3, "mean"], rounds=True, variant="mean"),
    fusible("numpy:triu", lambda d: [d.table(), 1]),
    fusible("numpy:fill_diagonal", lambda d: [d.table(), 0.0]),
    fusible("numpy:insert", lambda d: [d.table(), 2, 1.0], axis=1),
    fusible("numpy:delete", lambda d: [d.table(), [1, 5]], axis=0),
    fusible("numpy:array_split", lambda d: [d.table(), 5]),
    fusible("numpy:meshgrid", lambda d: [d.normal(d.rows), d.normal(d.columns)]),
    fusible("numpy:nan_to_num", lambda d: [_with_gaps(d.table())]),
    mixed("numpy:nanmean", lambda d: [_with_gaps(d.table())], axis=0, rounds=True),
    fusible("numpy:isclose", lambda d: [d.grey(), d.grey()], atol=0.25),
    fusible("numpy:polyval", lambda d: [[0.5, -1.0, 2.0], d.table()]),
    fusible("numpy:sinc", lambda d: [d.table()], rounds=True),
    fusible("numpy:average", lambda d: [d.table()], axis=1, rounds=True),
    fusible("numpy.fft:fftshift", lambda d: [d.spectrum()]),
    fusible("numpy.linalg:norm", lambda d: [d.table()], axis=1, rounds=True),
    fusible("numpy.polynomial:Chebyshev", lambda d: [d.table()], build=made_with([1.0, 0.5, 0.25, 2.0])),
    mixed("numpy:unwrap", lambda d: [d.table() * 3], rounds=True),
    mixed("numpy:median", lambda d: [d.table()], axis=0),
    mixed("numpy:cov", lambda d: [d.table()], rounds=True),
    mixed("numpy:histogram", lambda d: [d.grey()]),
]

CASES = [*SCIKIT_IMAGE, *SCIKIT_LEARN, *SCIPY, *LIBROSA, *TRANSFORMERS, *MONAI, *EINOPS, *NUMPY]
FUSE_OPTIONS = {}


def load(case):
    return case.load()


def arguments(case, size, seed):
    return case.arguments(Data(size, seed))


def check(case, fuse, sizes):
    """Compares `fuse(function)` with the function, over one call at each of `sizes`."""
    differential.compare(
        case.with_options(fuse(load(case))),
        case.with_options(load(case)),
        lambda seed: arguments(case, sizes[seed], seed),
        range(len(sizes)),
        rounds=case.rounds,
    )
