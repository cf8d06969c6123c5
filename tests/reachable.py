"""What an object keeps alive, whatever its structure."""

import gc
from types import FunctionType, ModuleType


def reachable(root):
    """Every object that it leads to, without passing through code."""
    found, waiting = {id(root): root}, [root]
    while waiting:
        for other in gc.get_referents(waiting.pop()):
            if id(other) not in found and not isinstance(other, type | ModuleType | FunctionType):
                found[id(other)] = other
                waiting.append(other)
    return list(found.values())


def held(root, kind):
    """Those of them that are of this class."""
    return [each for each in reachable(root) if isinstance(each, kind)]
