"""Each result has NumPy's strides and flags, whatever the layout of the operand."""

import numpy as np
import pytest
from capturing import assert_same_state, captured

import restride as rs

_CUBE = np.arange(4 * 6 * 5.0).reshape(4, 6, 5) % 11
OPERANDS = {
    "C": _CUBE,
    "Fortran": np.asfortranarray(_CUBE),
    "permuted": _CUBE.transpose(1, 2, 0),
    "reversed": _CUBE[::-1, :, ::-2].T,
    "broadcast": np.broadcast_to(_CUBE[0], _CUBE.shape),
    "broadcast and permuted": np.broadcast_to(_CUBE[:, :1], _CUBE.shape).T,
    "one row": _CUBE[:, :1].T,
}
CALLS = """
-x; x + x[0]; x + x.copy(); x > 3; x ** 2; divmod(x, 3); np.modf(x); np.where(x > 3, x, 0); np.clip(x, 1, 5); x.round()
np.round(x, 1); np.nan_to_num(x); np.isclose(x, 3); x.astype('f4'); x.copy(); np.copy(x); np.array(x); x.flatten()
x.ravel(); x.ravel('F'); x.reshape(-1, 2); np.ascontiguousarray(x); np.zeros_like(x); np.full_like(x, 2); x.conj()
x.real; np.imag(x); np.roll(x, 1); np.roll(x, 1, 0); np.roll(x, 0, 1); np.tile(x, 1); np.tile(x, 2)
np.tile(x, (2, 1, 1, 1)); np.repeat(x, 2); np.repeat(x, 2, 1); np.pad(x, 1); np.pad(x, 1, 'reflect'); np.pad(x, 0)
np.concatenate([x, x]); np.concatenate([x, x], -1); np.concatenate([x, x.copy()], 1); np.concatenate([x, x], None)
np.stack([x, x]); np.stack([x, x], -1); np.hstack([x, x]); np.vstack([x, x]); np.dstack([x, x]); np.block([x, x])
np.append(x, x, 0); np.append(x, 1); np.insert(x, 1, 0, 1); np.delete(x, 1, 0); np.delete(x, [0], 2)
np.resize(x, (3, 7)); np.array([x, x]); np.tril(x); np.triu(x, 1); np.diff(x); np.diff(x, axis=0)
np.gradient(x, axis=0); np.kron(x, x[:1, :1]); np.outer(x[0, 0], x[0, 0]); np.diag(x[0, 0]); np.trace(x); x.sum(0)
x.sum(1, keepdims=True); x.max(-1); x.argmax(0); x.argmin(1, keepdims=True); (x > 3).any(1); x.prod(0); np.ptp(x, 0)
np.count_nonzero(x, 0); np.nanmax(x, 1); np.cumsum(x, 0); x.cumsum(); np.add.reduce(x, 1); np.add.outer(x[0], x[0, 0])
x[[0, 1]]; x[:, [0, 0]]; x[..., [1, 0]]; x[[0, 1], :, [1, 0]]; x[:, [0, 0], [1, 0]]; x[x[:, 0, 0] < 99]
np.take(x, [0, 1], 2); np.take(x, [[0, 1]]); np.take_along_axis(x, (x > 3) * 0, 0); np.arange(11)[x.astype(int)]
np.select([x > 3], [x]); np.choose(x > 3, [x, -x]); np.einsum('ijk,ijk->ijk', x, x); np.meshgrid(x[0, 0], x[:, 0, 0])
np.add(x, 1, order='F'); x.flatten('K'); (x + 1).flatten('A'); np.ravel(x + 1, 'k'); x.reshape(-1, order='A', copy=True)
"""


@pytest.mark.parametrize("way", ["tiny", "numpy"])
@pytest.mark.parametrize("call", CALLS.strip().replace("\n", "; ").split("; "))
def test_a_result_is_laid_out_as_in_numpy(call, way):
    function = eval(f"lambda x: {call}")
    for name, x in OPERANDS.items():
        expected = {name: [function(x), x]}
        with captured(way):
            assert_same_state({name: [rs.fuse(function)(x), x]}, expected)
