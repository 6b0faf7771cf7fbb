"""A resize in other systems' terms."""

import random

import chains
import numpy as np
import pytest
import resize_oracle
from oracle import assert_same

import restride as rs
from restride.dialects import pillow

pytestmark = pytest.mark.usefixtures("without_compiling")


def cases(count, dtypes=("float32", "float32", "uint8")):
    for seed in range(count):
        rng = random.Random(seed)
        shape = [rng.randint(1, 14) for _ in range(rng.randint(1, 4))]
        yield chains.values(rng, shape, np.dtype(rng.choice(dtypes))), resize_oracle.random_call(rng, shape, 16)


def test_dask():
    dask_array = pytest.importorskip("dask.array")
    for x, call in cases(8):
        assert_same(rs.resize(dask_array.from_array(x, chunks=8), **call).compute(), rs.resize(x, **call))


def test_jax():
    jax = pytest.importorskip("jax")
    for x, call in cases(6):
        resize_oracle.assert_close(np.asarray(jax.jit(lambda x, call=call: rs.resize(x, **call))(x)), x, call)
    gradient = jax.grad(lambda x: rs.resize(x, 3, method="cubic", antialias=True).sum())(np.zeros(8, np.float32))
    np.testing.assert_allclose(gradient, resize_oracle.matrix(8, 3, "cubic", True).sum(0), atol=1e-6)


def test_torch_autograd_and_export():
    torch = pytest.importorskip("torch")
    x = torch.rand(5, 7, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(lambda x: rs.resize(x, (8, 3), method="cubic") ** 2, [x])

    class Model(torch.nn.Module):
        def forward(self, x, image):
            return rs.resize(x, (8, 3), method="lanczos"), pillow.resize(image, (4, 9))

    inputs = x.detach(), torch.randint(0, 256, (6, 7, 3), dtype=torch.uint8)
    torch.testing.assert_close(torch.export.export(Model(), inputs).module()(*inputs), Model()(*inputs))


@pytest.mark.parametrize("known", [True, False])
def test_onnx_export(known, scale):
    onnxruntime = pytest.importorskip("onnxruntime")
    from restride.onnx import export

    for x, call in cases(24 * scale):
        shape = x.shape if known else [f"n{axis}" for axis in range(x.ndim)]
        tensor = rs.resize(rs.input(shape, x.dtype, name="x"), **call)
        if not known and call["method"] in ("lanczos", "area"):
            with pytest.raises(NotImplementedError, match="must be known"):
                export(tensor)
            continue
        model = export(tensor)
        assert any(node.op_type == "Resize" for node in model.graph.node) == (call["method"] in ("linear", "cubic"))
        (result,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
        exact = resize_oracle.resize(x, **call)
        exact, slack = (exact.clip(0, 255), 0.51) if x.dtype == np.uint8 else (exact, 1e-3)
        np.testing.assert_allclose(result, exact, atol=slack, err_msg=f"{x.shape} {call}")
