"""torchvision's v2 transforms, caught at its kernels.

A transform's own Python runs unwatched, on images whose kernels are only noted (`capture.py`, `images.py`). `rules.py`
makes *steps* of each kernel's arguments, `passes.py` runs a few steps at a time, and `colours.py` and `geometry.py`
have their formulas.
"""
