"""Array work that has been put off, and the running of it.

A result exists at once, as a real array, and gets its contents when the `log` is flushed. A flush turns the lines into
a key. `programs` runs a kernel for it if one is ready, and otherwise `replay` lets the array library run each line.
Nothing here knows that library: it supplies the `operations` and the `memories`.
"""
