"""What a function reads and writes beside its arguments, found by watching each line that it runs.

`bytecode` says which names a line uses. `watcher` looks those up, before the line runs, in every object that the
function can reach. `state` holds what was found, to check it on later calls or to put it back. `purity` says which
compiled code may have state that cannot be seen.
"""

from restride.frontend.watching.state import State
from restride.frontend.watching.watcher import CannotFollow, Observer, Watcher

__all__ = ["CannotFollow", "Observer", "State", "Watcher"]
