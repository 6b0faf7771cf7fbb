"""An allocator for NumPy whose arrays start on a cache line, as streaming stores need, and still own their data."""

import contextvars
import ctypes
import functools
from typing import Any

import numpy as np

from restride._support.layout import RESULT_ALIGNMENT
from restride.backend.llvm.jit import Code

_SET_HANDLER = 304  # its place in NumPy's C API
_CAPSULE_NAME = b"mem_handler"
_POINTER, _OBJECT, _API = ctypes.c_void_p, ctypes.py_object, ctypes.pythonapi

# The C library's aligned blocks are badly reused, so each is cut from a larger one. That one's address, and then the
# size that was asked for, stand before the data.
_SOURCE = """
define ptr @aligned(ptr %block, i64 %size) {{
  %failed = icmp eq ptr %block, null
  br i1 %failed, label %none, label %some
none:
  ret ptr null
some:
  %start = ptrtoint ptr %block to i64
  %past = add i64 %start, {margin}
  %address = and i64 %past, -{line}
  %data = inttoptr i64 %address to ptr
  %first = getelementptr i64, ptr %data, i64 -2
  store ptr %block, ptr %first
  %second = getelementptr i64, ptr %data, i64 -1
  store i64 %size, ptr %second
  ret ptr %data
}}
define ptr @allocate(ptr %context, i64 %size) {{
  %whole = add i64 %size, {margin}
  %block = call ptr inttoptr (i64 {malloc} to ptr)(i64 %whole)
  %data = call ptr @aligned(ptr %block, i64 %size)
  ret ptr %data
}}
define ptr @allocate_zeros(ptr %context, i64 %count, i64 %each) {{
  %size = mul i64 %count, %each
  %whole = add i64 %size, {margin}
  %block = call ptr inttoptr (i64 {calloc} to ptr)(i64 %whole, i64 1)
  %data = call ptr @aligned(ptr %block, i64 %size)
  ret ptr %data
}}
define ptr @resize(ptr %context, ptr %old, i64 %size) {{
  %data = call ptr @allocate(ptr %context, i64 %size)
  %failed = icmp eq ptr %data, null
  br i1 %failed, label %done, label %move
move:
  %second = getelementptr i64, ptr %old, i64 -1
  %before = load i64, ptr %second
  %shrinks = icmp ult i64 %size, %before
  %kept = select i1 %shrinks, i64 %size, i64 %before
  call ptr inttoptr (i64 {memcpy} to ptr)(ptr %data, ptr %old, i64 %kept)
  call void @release(ptr %context, ptr %old, i64 %before)
  br label %done
done:
  ret ptr %data
}}
define void @release(ptr %context, ptr %old, i64 %size) {{
  %absent = icmp eq ptr %old, null
  br i1 %absent, label %done, label %give
give:
  %first = getelementptr i64, ptr %old, i64 -2
  %block = load ptr, ptr %first
  call void inttoptr (i64 {free} to ptr)(ptr %block)
  br label %done
done:
  ret void
}}
"""


class _Handler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        ("context", _POINTER),
        ("calls", _POINTER * 4),
    )


@functools.cache
def aligning_context() -> contextvars.Context:
    """One in which NumPy uses this allocator. For Linux."""
    libc, names = ctypes.CDLL(None), ("malloc", "calloc", "memcpy", "free")
    source = _SOURCE.format(
        line=RESULT_ALIGNMENT,
        margin=RESULT_ALIGNMENT + 16,
        **{name: ctypes.cast(libc[name], _POINTER).value for name in names},
    )
    code = Code(source, ("allocate", "allocate_zeros", "resize", "release"), is_minor=True)
    handler = _Handler(b"restride_aligned", 1, None, (*code.addresses,))
    _API.Py_IncRef(_OBJECT((code, handler, _CAPSULE_NAME)))  # an array may be freed while the interpreter shuts down
    new_capsule = ctypes.PYFUNCTYPE(_OBJECT, _POINTER, ctypes.c_char_p, _POINTER)(("PyCapsule_New", _API))
    open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_POINTER), _OBJECT, _POINTER)(("PyCapsule_GetPointer", _API))
    core: Any = np._core  # type: ignore[attr-defined]
    set_handler = ctypes.PYFUNCTYPE(_OBJECT, _OBJECT)(
        open_capsule(core._multiarray_umath._ARRAY_API, None)[_SET_HANDLER]
    )
    context = contextvars.Context()
    context.run(set_handler, new_capsule(ctypes.addressof(handler), _CAPSULE_NAME, None))
    return context
