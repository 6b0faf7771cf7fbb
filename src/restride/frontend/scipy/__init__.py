"""SciPy's `ndimage` under capture. Its Python runs like a user's, and its few compiled functions become lines."""
