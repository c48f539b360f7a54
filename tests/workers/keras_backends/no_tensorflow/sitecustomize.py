"""With this folder on PYTHONPATH, a process finds none of the packages in HIDDEN_PACKAGES, as if they were missing."""

import os
import sys
from importlib.machinery import PathFinder


class _Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in os.environ["HIDDEN_PACKAGES"].split() else super().find_spec(name, path, target)


sys.meta_path[sys.meta_path.index(PathFinder)] = _Finder
