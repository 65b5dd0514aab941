"""Where a study keeps a file that it times, so that no disk is in the measurement."""

import shutil
from pathlib import Path

MEMORY_BACKED = Path("/dev/shm")


def has_room(folder: Path, size: float) -> bool:
    return folder.is_dir() and shutil.disk_usage(folder).free >= size
