"""Whether a clone fits beside the old data, on each volume that the data lies on. Blocks."""

from collections import Counter
from pathlib import Path

from agent.postgres import locations
from agent.postgres.data_directory import major_version
from agent.postgres.layout import Layout
from agent.settings.values import format_size
from agent.system.files import free_bytes, tree_bytes

_SEGMENTS_FOR_A_START = 4


def shortage_for_clone(layout: Layout, primary_bytes: int, segment_size: int) -> str | None:
    """Says which volume is too small. The primary reports one size, so growth is taken to be in PGDATA."""
    major, outside = major_version(layout.pgdata), locations.in_use(layout)
    tablespaces = {place: locations.part_bytes(link, major) for link, place in outside.items() if link != layout.wal}
    inside = tree_bytes(layout.pgdata) - (0 if layout.wal.is_symlink() else tree_bytes(layout.wal))
    needs = [(layout.state, max(inside, primary_bytes - sum(tablespaces.values()))), *tablespaces.items()]
    needs.append((outside.get(layout.wal, layout.state), _SEGMENTS_FOR_A_START * segment_size))
    volumes: dict[int, Path] = {}
    needed: Counter[Path] = Counter()
    for place, size in needs:
        needed[volumes.setdefault(place.stat().st_dev, place)] += size
    for place, size in needed.items():
        if (free := free_bytes(place)) < size:
            where = "" if place == layout.state else f" in {place}"
            return f"that needs {format_size(size)}{where} beside the old and {format_size(free)} are free"
    return None
