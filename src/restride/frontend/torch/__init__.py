"""PyTorch code under capture.

A call of one of PyTorch's compiled functions is recorded once, as ATen operators. From then on each of those is a line
of the log, and gives a real tensor whose contents come later. The `tape` remembers which tensor came from which, for
`replay` and for autograd's `history`.
"""
