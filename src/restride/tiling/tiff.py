"""A tifffile series or page, as an array that can be sliced."""

import tempfile
from contextlib import ExitStack
from typing import Any

import numpy as np

from restride._support.dtypes import Array
from restride._support.errors import import_extra
from restride.tiling import streams
from restride.tiling.reserving import reserve

_COPY_BYTES = 4 << 20


def tiff_array(image: Any, cleanup: ExitStack) -> Any:
    is_series, file = hasattr(image, "levels"), image.parent.filehandle._fh
    if is_series:
        offset = image.dataoffset if image.transform is None else None
    else:
        offset = image.dataoffsets[0] if image.keyframe.is_final else None
    if offset is not None and streams.is_mappable(file):
        return image.parent.filehandle.memmap_array(_dtype_on_disk(image), image.shape, offset)
    if streams.is_sequential(file):
        return _unpacked(image, offset)
    zarr = import_extra("zarr", "tiff")
    store = image.aszarr(level=0, read_only=True) if is_series else image.aszarr(read_only=True)
    cleanup.callback(store.close)

    class WithRanges(zarr.storage.WrapperStore):  # type: ignore[misc,name-defined]
        """Zarr asks for a part of a chunk at an image's edge, and tifffile gives only whole ones."""

        async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
            whole = await store.get(key, prototype)
            return whole if whole is None or byte_range is None else whole[byte_range.start : byte_range.end]

    return zarr.open_array(WithRanges(store), mode="r")


def _unpacked(image: Any, offset: int | None) -> Array:
    """The image in a temporary file, after one pass over its stream. Raw cells begin at `offset`."""
    with tempfile.TemporaryFile() as file:
        if offset is None:
            reserve(file, 0, image.nbytes)
            return image.asarray(out=np.memmap(file, image.dtype, "w+", shape=image.shape))
        # tifffile would read raw cells in one call, for which a decompressor holds them all in memory.
        handle, count = image.parent.filehandle, _COPY_BYTES // image.dtype.itemsize
        handle.seek(offset)
        for start in range(0, image.size, count):
            file.write(handle.read_array(_dtype_on_disk(image), min(count, image.size - start)).data)
        file.flush()
        return np.memmap(file, image.dtype, "r", shape=image.shape)


def _dtype_on_disk(image: Any) -> str:
    return image.parent.byteorder + image.dtype.char
