"""NumPy code.

`rules` and the files that it gathers say what each function makes of tensors, and `calls` applies them. On real arrays,
`capture` decides what is put off, `lines` adds it to the log, and `forms` turns a line into nodes by those rules.
"""
