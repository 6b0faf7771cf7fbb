"""Tile an array, run a function on the tiles, and stitch the results, in memory that does not grow with the array."""

from restride.tiling.mapping import map_tiles

__all__ = ["map_tiles"]
