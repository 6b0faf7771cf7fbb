import pytest

from restride.frontend.following import Attempt


@pytest.fixture
def traces(monkeypatch):
    """Gains an item whenever a function is traced. A counter inside the function would be state that it changes."""
    made, follow = [], Attempt.follow
    monkeypatch.setattr(Attempt, "follow", lambda self: made.append(self) or follow(self))
    return made
