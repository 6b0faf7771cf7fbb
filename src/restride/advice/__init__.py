"""Where in a script `fuse` would help.

Each function of the script gets a *probe*, which times its calls. A few calls are *rehearsed*: they are captured as
under `fuse`, but their library does all the work, so results keep their bits. Kernels are timed on the side.
"""
