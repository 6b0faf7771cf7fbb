import pytest

from tests.support import torch_ways


@pytest.fixture(params=["replayed", "planned", "numpy"])
def way(request):
    """Each way of a call that compiles nothing. Gives the counts of what has run."""
    with torch_ways.captured(request.param) as counts:
        yield counts
