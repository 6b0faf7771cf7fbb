"""A graph with concrete shapes and strides, turned into stages of boxes."""
