"""The GPU backends: one emitter and one launch planner, under thin `opencl` and `cuda` launchers.

`runner` takes a stage through the others. `patterns` joins boxes that share memory sectors, `gather` turns an
accumulate stage into boxes, `reduce` gives each total of a reduce stage a thread, `mapping` lays each box over threads,
and `launches` packs the boxes' numbers into a table of records. `emitter` writes the kernel that reads it. `variants`
defines the terms that they share. A halo group has a table and a kernel of its own, from `strips` and `strip_emitter`.
"""
