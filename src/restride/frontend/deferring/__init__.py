"""The capture of a call on real arrays. Their work goes into a log, which is flushed before anything else could tell.

Late arrays are only ever held by the frames of this call, and by containers and holders that only those frames hold.
Whatever could show one to other code, or let that code see or cause a change to an array that the log uses,
flushes first.

One object answers every site. Its class has layers: `flushing`, `holders`, `protocols`, `instructions`, `loops`,
`builtins`, `library_calls`, `calls`. While a report is open, `reporting` comes on top.
"""
