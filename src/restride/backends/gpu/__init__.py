"""The GPU backends: one emitter and one launch planner, under thin `opencl` and `cuda` launchers."""
