"""Halo groups: stages that run strip by strip, so that what passes between them stays in cache.

`grouping` chooses the stages, `sizing` the strips' shape, and `cutting` the cells of each stage in each strip.
`overwriting` lets a group write to an output that it also reads. All see accesses as the `places` in their buffers.
`borders` are members that lack some of the group's axes.
"""

from restride.plan.halos.grouping import with_halo_groups

__all__ = ["with_halo_groups"]
