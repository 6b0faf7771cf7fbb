import pytest

from restride.tiling import background, blocks, canvas, coverage, decoding, pool, shelf


@pytest.fixture
def cramped(monkeypatch):
    """Small arrays take the paths of huge ones: many blocks, temporary files, and storage in threads."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 64)
    monkeypatch.setattr(canvas, "_SEARCH_MERGES_AFTER", 1)
    monkeypatch.setattr(shelf, "MEMORY_BYTES", 0)
    monkeypatch.setattr(coverage, "KEPT_BYTES", 256)
    monkeypatch.setattr(pool, "_MAPPED_FROM_BYTES", 16)
    monkeypatch.setattr(decoding, "_READ_BYTES", 256)
    monkeypatch.setattr(background, "_SLOW_SECONDS_EACH", 0)
    monkeypatch.setattr(background, "_SLOW_SECONDS_IN_ALL", 0)
