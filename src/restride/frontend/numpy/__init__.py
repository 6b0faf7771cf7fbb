"""Reading a function as NumPy code.

`methods` gives a tensor the face of an array. Each use of it goes through `calls` to a rule in `rules`, `creation` or
`inlining`, or else to NumPy itself in `breaks`. `patching` catches the calls that NumPy's protocols do not show, and
`reading` puts these together for `fuse`.
"""
