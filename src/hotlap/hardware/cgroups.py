"""The control groups that limit this process, as a container's do."""

from collections.abc import Iterator
from pathlib import Path

from hotlap.hardware.tools import read_text


def cgroup_folders(controller: str, root: Path = Path("/")) -> Iterator[Path]:
    """This process's group and those above it, in version 1 or 2. A container may see only the top one."""
    for line in read_text(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(group.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))
