"""`grid_sample`, `affine_grid` and depthwise convolutions under `fuse`, against PyTorch itself."""

import itertools
import random

import pytest

import restride as rs

torch = pytest.importorskip("torch")
F = torch.nn.functional

OPTIONS = [
    {"mode": mode, "padding_mode": padding, "align_corners": aligns}
    for mode, padding, aligns in itertools.product(
        ["nearest", "bilinear", "bicubic"], ["zeros", "border", "reflection"], [False, True]
    )
]


def noise(*shape, dtype=torch.float32):
    return torch.rand(shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape)))


def check(function, *tensors, tolerance=2e-5):
    """The values, the strides, and the gradients of the tensors that ask for one."""
    got, expected = rs.fuse(function, strict=True)(*tensors), function(*tensors)
    torch.testing.assert_close(got, expected, rtol=0, atol=tolerance, equal_nan=True, check_stride=True)
    if leaves := [tensor for tensor in tensors if tensor.requires_grad]:
        seed = noise(*got.shape, dtype=got.dtype)
        torch.testing.assert_close(*[torch.autograd.grad(result, leaves, seed) for result in (got, expected)])


def check_sampling(rng, options):
    count, dtype = 2 if options["mode"] == "bicubic" else rng.choice([2, 3]), rng.choice([torch.float32, torch.float64])
    batch, sizes = rng.randint(1, 2), [rng.choice([1, 2, 5, 6, 11]) for _ in range(2 * count)]
    x = noise(batch, rng.choice([1, 3, 6]), *sizes[:count], dtype=dtype)
    grid = noise(batch, *sizes[count:], count, dtype=dtype) * rng.choice([2.5, 9]) - 1.3
    if rng.random() < 0.5:
        x.view(-1)[rng.randrange(x.numel())] = torch.nan
    if rng.random() < 0.5:
        grid.view(-1)[rng.randrange(grid.numel())] = rng.choice([torch.nan, torch.inf, -torch.inf, 1, -1])
    check(lambda x, grid: F.grid_sample(x, grid, **options), x, grid)


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_grid_sample(options, without_compiling, scale):
    for seed in range(scale):
        check_sampling(random.Random(f"{seed}{options}"), options)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("size", [(1, 1, 9, 14), (2, 2, 37, 21), (1, 1, 6, 7, 10)])
def test_samples_on_the_border_of_two_cells_go_the_same_way(size, align_corners, without_compiling):
    def halved(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, size, align_corners), "nearest", align_corners=align_corners)

    count = len(size) - 2
    x = noise(*size[:2], *[2 * extent + 2 * align_corners * extent - 2 * align_corners for extent in size[2:]])
    check(halved, x, torch.eye(count, count + 1).repeat(size[0], 1, 1), tolerance=0)


def transformed(x, theta):
    return F.grid_sample(x, F.affine_grid(theta, (2, 3, 20, 24), align_corners=False), align_corners=False) * 2


def test_an_affine_grid_is_never_stored(on_llvm):
    arguments = noise(2, 3, 16, 18), noise(2, 2, 3) * 2 - 1
    check(transformed, *arguments)
    assert rs.fuse(transformed).explain(*arguments).passes == 1


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
def test_gradients_reach_the_image_and_the_matrix(padding, without_compiling):
    def function(x, theta):
        return F.grid_sample(x, F.affine_grid(theta, (2, 2, 4, 5), True), padding_mode=padding, align_corners=True)

    tensors = noise(2, 2, 6, 7, dtype=torch.float64), noise(2, 2, 3, dtype=torch.float64) * 2 - 1
    check(function, *[tensor.requires_grad_() for tensor in tensors])


def check_convolution(rng):
    count, channels, filters = rng.randint(1, 3), rng.choice([1, 3]), rng.choice([1, 1, 2])
    window = [rng.randint(1, 3 if count == 3 else 5) for _ in range(count)]
    x = noise(2, channels, *[rng.randint(9, 12) for _ in range(count)], dtype=torch.float64)
    if count == 2 and rng.random() < 0.5:
        x = x.contiguous(memory_format=torch.channels_last)
    parameters = [noise(channels * filters, 1, *window, dtype=x.dtype), noise(channels * filters, dtype=x.dtype)]
    options = {"stride": rng.choice([1, 1, 2]), "padding": rng.randint(0, 2), "dilation": rng.choice([1, 1, 2])}
    tensors = [tensor.requires_grad_(rng.random() < 0.3) for tensor in (x, *parameters[: rng.randint(1, 2)])]
    check(lambda *tensors: getattr(F, f"conv{count}d")(*tensors, groups=channels, **options).relu(), *tensors)


def test_depthwise_convolutions(without_compiling, scale):
    for seed in range(6 * scale):
        check_convolution(random.Random(seed))


def test_a_blur_fuses_with_its_neighbours(backend):
    def sharpened(x, kernel):
        return x * 2 - F.conv2d(F.pad(x, (1, 1, 0, 0), mode="reflect"), kernel.expand(3, 1, 1, 3), groups=3)

    check(sharpened, noise(1, 3, 12, 40), noise(3))
    assert rs.fuse(sharpened).explain(noise(1, 3, 12, 40), noise(3)).passes == 1


def test_a_dense_convolution_is_a_break():
    with pytest.raises(rs.FusionError, match="not a depthwise"):
        rs.fuse(F.conv2d, strict=True)(noise(1, 2, 5, 5), noise(2, 2, 3, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_nearest_samples_of_a_crop_by_half_a_cell(dtype, backend):
    for extent in (6, 10, 14):
        steps = (torch.arange(11, dtype=dtype) - 5) * (2 / extent)
        grid = torch.cartesian_prod(steps, steps).view(1, 11, 11, 2)
        x = noise(1, 1, extent, extent, dtype=dtype)
        check(lambda x, grid: F.grid_sample(x, grid, "nearest", align_corners=False), x, grid, tolerance=0)
