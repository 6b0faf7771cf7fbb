"""`fuse` as the tests of the engine use it."""

import functools

import restride as rs

fuse_to_new = functools.partial(rs.fuse, views=False)
"""A chain that ends in a view still runs a kernel."""

fuse_as_numpy = functools.partial(rs.fuse, semantics="numpy")
