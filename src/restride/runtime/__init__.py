"""A graph and arrays in, results out: binding, the choice of backend, caches and settings."""

from restride.backend import backends
from restride.runtime.explanation import Explanation
from restride.runtime.job import Shaped, to_host
from restride.runtime.segment import Segment
from restride.runtime.settings import config, current_settings

__all__ = ["Explanation", "Segment", "Shaped", "backends", "config", "current_settings", "to_host"]
