"""What an open file object allows."""

import io

from restride._support.kinds import is_from

_DECOMPRESSORS = ("gzip", "bz2", "lzma", "zipfile", "compression", "backports", "pyzstd", "lz4")


def is_mappable(file: object) -> bool:
    """Whether its descriptor holds the bytes that it reads. That of a gzip file holds the compressed ones."""
    return isinstance(getattr(file, "raw", file), io.FileIO)


def is_sequential(file: object) -> bool:
    """Whether it decompresses from its start again to seek backwards."""
    stream = getattr(file, "raw", file)
    if is_from(stream, "tarfile"):  # a member reads through its archive
        stream = getattr(stream, "fileobj", None)
    return any(is_from(stream, package) for package in _DECOMPRESSORS)
