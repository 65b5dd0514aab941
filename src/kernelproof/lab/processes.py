"""Fresh interpreters, for measurements that a warm process would spoil."""

import os
import sys


def child_environment() -> dict[str, str]:
    """A child imports what this process can: neither this package nor a peer need be installed."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
