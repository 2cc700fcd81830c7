"""The control groups whose limits hold for this process."""

from collections.abc import Iterator
from pathlib import Path

MEMBERSHIP = Path("/proc/self/cgroup")


def enclosing(controller: str, membership: Path, root: Path) -> Iterator[Path]:
    """The folders of this process's group and of those above it, in both versions of cgroups."""
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        mount, own = root / controller if controllers else root, Path(group.lstrip("/"))
        yield from (mount / level for level in (own, *own.parents))
