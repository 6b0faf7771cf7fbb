import random
import weakref

import chains
import ml_dtypes
import numpy as np
import oracle
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd import gradcheck, gradgradcheck

import restride as rs
from tests.support.fusing import fuse_as_numpy

STARTS = np.array([[0, 1], [1, 2], [1, 2]])

OPERATIONS = {
    "array_split": lambda x: rs.array_split(x, 3, 1),
    "astype": lambda x: rs.astype(x, torch.complex128),
    "broadcast_to": lambda x: rs.broadcast_to(x, (2, 3, 4)),
    "concatenate": lambda x: rs.concatenate([x, x], 1),
    "copy": rs.copy,
    "crops": lambda x: rs.crops(x, STARTS, (2, 3), bounds="pad"),
    "expand_dims": lambda x: rs.expand_dims(x, 1),
    "flip": rs.flip,
    "fold": lambda x: rs.fold(x, 8, 2),
    "fold mean": lambda x: rs.fold(x, 8, 2, reduce="mean", weights="hann"),
    "fold last": lambda x: rs.fold(x, 8, 2, reduce="last"),
    "moveaxis": lambda x: rs.moveaxis(x, 0, 1),
    "pad": lambda x: rs.pad(x, (1, 3), "reflect"),
    "paste": lambda x: rs.paste(x, torch.tensor([[-1], [2], [3]]), 6),
    "repeat": lambda x: rs.repeat(x, [2, 0, 1], 0),
    "reshape": lambda x: rs.reshape(x, (2, -1)),
    "roll": lambda x: rs.roll(x, 5),
    "slice": lambda x: rs.slice(x, torch.tensor([-1, 1]), torch.tensor([0, 9]), steps=[-1, 2]),
    "sliding_window_view": lambda x: rs.sliding_window_view(x, (2, 3)),
    "split": lambda x: rs.split(x, 2, 1),
    "squeeze": lambda x: rs.squeeze(x[None]),
    "stack": lambda x: rs.stack([x, x], 1),
    "swapaxes": lambda x: rs.swapaxes(x, 0, 1),
    "take": lambda x: rs.take(x, [0, -1, 0], 1),
    "tile": lambda x: rs.tile(x, (2, 1)),
    "transpose": rs.transpose,
    "unfold": lambda x: rs.unfold(x, (2, 3), 2, padding=1, edge="shift"),
    "unstack": rs.unstack,
    "arithmetic": fuse_as_numpy(lambda x: (x * x[::-1] - 2) / (x[:1] + 5)),
    "lazy": lambda x: (rs.pad(rs.lazy(x), 1, "edge")[1:] * rs.lazy(x)[0, 0]).compute(),
    "input": lambda x: rs.unfold(rs.input(("n", None), str(x.dtype)[6:], "x"), 2).compute(x=x),
}
REAL_OPERATIONS = {
    "clip": lambda x: rs.clip(x, -0.5, 0.5),
    "rint": rs.rint,
    "fold max": lambda x: rs.fold(x, 8, 2, reduce="max"),
    "fold min": lambda x: rs.fold(x, 8, 2, reduce="min"),
}


def sample(*shape, dtype=torch.float64):
    return torch.randn(*shape, dtype=dtype, generator=torch.Generator().manual_seed(sum(shape))).requires_grad_()


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, torch.float64) for name in OPERATIONS | REAL_OPERATIONS]
    + [(name, torch.complex128) for name in OPERATIONS],
)
def test_derivatives_match_finite_differences(name, dtype, scale):
    operation, x = (OPERATIONS | REAL_OPERATIONS)[name], sample(3, 4, dtype=dtype)
    with rs.config(backend="numpy"):
        assert gradcheck(operation, x, check_forward_ad=True, fast_mode=True)
        if scale > 1 or not dtype.is_complex:
            assert gradgradcheck(operation, x, check_fwd_over_rev=True, fast_mode=True)


def test_gradients_of_random_chains_are_adjoint(scale):
    @settings(max_examples=20 * scale)
    @given(st.integers(0, 2**32))
    def check(seed):
        rng = random.Random(seed)
        chain = chains.random_chain(rng, [np.dtype("f8")], chains.LINEAR, largest=2000, whole=True, layouts=False)
        x, step = (
            torch.tensor(chain.input, requires_grad=True),
            chains.values(rng, chain.input.shape, np.dtype("f8"), True),
        )
        y, moved = fuse_as_numpy(chain.apply)(x), chain.input + step
        np.testing.assert_array_equal(y.detach(), chain.expected)
        for each in chain.steps:
            moved = np.asarray(each.theirs(moved))
        seed = chains.values(rng, y.shape, np.dtype("f8"), True)
        (gradient,) = torch.autograd.grad(y, x, torch.from_numpy(seed))
        assert (gradient.numpy() * step).sum() == (seed * (moved - chain.expected)).sum(), chain

    with rs.config(backend="numpy"):
        check()


@pytest.mark.opencl_cases(0)
def test_windows_and_their_gradient_equal_pytorchs(backend):
    x = sample(2, 3, 7, 6, dtype=torch.float32).to("cuda" if backend == "cuda" and torch.cuda.is_available() else "cpu")
    ours = fuse_as_numpy(lambda x: rs.unfold(x, (3, 3), 2, padding=1).transpose(0, 1, 4, 5, 2, 3).reshape(2, 27, -1))(x)
    theirs = F.unfold(x, 3, padding=1, stride=2)
    assert torch.equal(ours, theirs)
    seed = torch.randn_like(theirs)
    torch.testing.assert_close(torch.autograd.grad(ours, x, seed), torch.autograd.grad(theirs, x, seed))


def test_only_results_that_depend_on_a_gradient_have_one():
    x, w = sample(4), torch.ones(4)
    doubled, whole, constant = fuse_as_numpy(lambda x, w: (x * w * 2, x.astype("int32"), np.ones(2)))(x, w)
    assert (doubled.requires_grad, whole.requires_grad, constant.requires_grad) == (True, False, False)
    doubled.sum().backward()
    assert x.grad.tolist() == [2] * 4
    with torch.no_grad():
        assert not rs.flip(x).requires_grad


def test_a_closed_over_parameter_gets_gradients_and_follows_the_optimiser():
    weight = torch.nn.Parameter(torch.ones(3))
    scaled = fuse_as_numpy(lambda x: x[::-1] * weight)
    for expected in ([3, 2, 1], [-6, -2, 0]):
        y = scaled(torch.tensor([1.0, 2, 3]))
        assert y.tolist() == expected
        (gradient,) = torch.autograd.grad(y.sum(), weight)
        with torch.no_grad():
            weight -= gradient


def test_a_value_derived_from_a_parameter_is_not_kept_in_the_trace():
    weight = torch.nn.Parameter(torch.ones(2))
    scaled = fuse_as_numpy(lambda x: x * weight.square())
    with torch.inference_mode():
        assert scaled(torch.ones(2)).tolist() == [1, 1]
    for value in (1, 3):
        weight.data.fill_(value)
        assert torch.autograd.grad(scaled(torch.ones(2)).sum(), weight)[0].tolist() == [2 * value] * 2


def test_only_what_the_gradient_reads_is_saved():
    def saved_by(function, *args):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor.shape) or tensor, lambda t: t):
            function(*args)
        return saved

    x, w = sample(5, 4), sample(4)
    assert saved_by(rs.unfold, x, 2) == []
    assert saved_by(fuse_as_numpy(lambda x, w: x * w), x, w.detach()) == [w.shape]
    assert saved_by(rs.take, x, torch.tensor([1, 2])) == [(2,)]
    middle = x * 2
    y, alive = rs.flip(middle), weakref.ref(middle)
    del middle
    assert alive() is None and y.requires_grad


@pytest.mark.parametrize("take", [rs.take, lambda x, indices: rs.lazy(x)[indices].compute()])
def test_numpy_indices_may_be_reused_before_backward(take):
    x, indices = sample(3), np.array([0, 0])
    y = take(x, indices)
    indices[:] = 2
    y.sum().backward()
    assert x.grad.tolist() == [2, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_result_can_be_changed_in_place(dtype):
    x = torch.tensor([-1.0, 2.0], dtype=dtype, requires_grad=True)
    rs.flip(x).relu_().sum().backward()
    assert x.grad.tolist() == [0, 1]


def test_function_transforms():
    ours, theirs = fuse_as_numpy(lambda x: np.roll(x, 1) * x), lambda x: torch.roll(x, 1) * x
    x = sample(3, 4).detach()
    for transform in (torch.func.vmap, torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(transform(ours)(x), transform(theirs)(x))
    per_sample = torch.func.vmap(torch.func.grad(lambda row: ours(row).sum()))(x)
    torch.testing.assert_close(per_sample, torch.roll(x, 1, 1) + torch.roll(x, -1, 1))


def test_bfloat16_keeps_its_bits_and_sums_in_float32(backend):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).reshape(256, 256)
    assert torch.equal(rs.transpose(x).view(torch.int16), x.view(torch.int16).T)
    one = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    rs.broadcast_to(one, (512,)).sum().backward()
    assert one.grad.item() == 512
    assert np.asarray(rs.lazy(x)[:1]).dtype == ml_dtypes.bfloat16


def test_conjugate_and_negation_bits():
    z = torch.tensor([1 + 2j, 3 - 4j])
    assert rs.flip(z.conj()).tolist() == [3 + 4j, 1 - 2j]
    assert z.conj().imag.is_neg() and rs.flip(z.conj().imag).tolist() == [4, -2]
    with pytest.raises(ValueError, match="conjugated"):
        rs.flip(z, out=torch.empty_like(z).conj())


def test_inputs_are_not_copied_and_results_are_new():
    x = torch.arange(24.0).reshape(4, 6)[:, ::2].T
    assert fuse_as_numpy(lambda x: x.T).explain(x).scratch_bytes == 0
    y = rs.copy(x)
    assert torch.equal(y, x) and y.is_contiguous() and y.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


def test_out_bumps_the_version():
    w, buffer = sample(3), torch.ones(3, dtype=torch.float64)
    loss = (w * buffer).sum()
    assert rs.flip(torch.arange(3.0).double(), out=buffer) is buffer
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_under_autograd():
    x, out = sample(3), torch.zeros(3, dtype=torch.float64)
    assert rs.flip(x, out=out) is out
    out[0].backward()
    assert x.grad.tolist() == [0, 0, 1]
    with pytest.raises(TypeError, match="drop the gradient"):
        rs.flip(x, out=np.zeros(3))
    with pytest.raises(rs.ShapeError):
        rs.flip(x, out=torch.zeros(2, 3, dtype=torch.float64))


def test_the_result_is_of_the_datas_library():
    data, indices = np.arange(5.0), torch.tensor([3, 1])
    for result in (rs.take(data, indices), rs.take(data, indices=indices), rs.crops(data, indices[:, None], 1)[:, 0]):
        assert type(result) is np.ndarray and result.tolist() == [3, 1]
    assert type(rs.slice(data, indices[1:], indices[:1])) is np.ndarray
    assert type(rs.take(torch.from_numpy(data), indices.numpy())) is torch.Tensor


def test_meta_tensors_give_shapes():
    y = rs.unfold(torch.empty(2, 9, device="meta", dtype=torch.float16), 3, 2)
    assert (y.shape, y.dtype, y.is_meta) == ((2, 4, 3), torch.float16, True)


def test_jit_trace_is_refused_instead_of_recording_a_constant():
    with pytest.raises(TypeError, match="as a constant"):
        torch.jit.trace(lambda x: rs.flip(x), torch.ones(3))


@fuse_as_numpy
def mirrored(x):
    return np.pad(x, 2, "reflect").T * 2


class Mirrored(torch.utils.data.Dataset):
    def __init__(self):
        self.images, self.transform = torch.arange(4 * 600 * 600.0).reshape(4, 600, 600), mirrored

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index])


@pytest.mark.parametrize("context", ["fork", pytest.param("spawn", marks=pytest.mark.large)])
def test_data_loader_workers(context):
    dataset = Mirrored()
    expected = [oracle.pad(image, [(2, 2)] * 2, "reflect").T * 2 for image in dataset.images.numpy()]
    with rs.config(threads=2):
        for _ in range(3):  # the parent has compiled and started its threads before it forks
            dataset[0]
        loader = torch.utils.data.DataLoader(dataset, 2, num_workers=1, multiprocessing_context=context, timeout=120)
        np.testing.assert_array_equal(torch.cat(list(loader)), expected)


def test_the_example_learns():
    from examples import train_unfold3d

    first, last = train_unfold3d.train(steps=25)
    assert last < first / 2
