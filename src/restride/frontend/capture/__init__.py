"""Seeing what a function does, while its Python runs.

`rewriting` makes a twin of a code object, in which each instruction that could meet an array first asks a site.
The site hands its operands to the call's `Capture`, which does the work in its own way or lets the instruction run.
"""
