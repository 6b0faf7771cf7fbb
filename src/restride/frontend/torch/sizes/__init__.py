"""One tape for tensors of many sizes.

The function runs on real tensors, but gets symbolic numbers for their extents. `shadow` then repeats each of its calls
into PyTorch on `twins`, which have symbolic layouts and no data. There PyTorch's own code works out the arguments of
the operators, through `symints`, and leaves a guard wherever it branches. `shapes` gives each operator's symbolic
result. `general` replays the tape that comes of this.
"""
