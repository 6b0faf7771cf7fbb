"""Recognising the objects of optional packages."""


def is_from(value: object, package: str, *classes: str) -> bool:
    """Whether `value` is of one of a package's classes, with no need to import that package."""
    return any(
        kind.__module__.partition(".")[0] == package and (not classes or kind.__name__ in classes)
        for kind in type(value).__mro__
    )
