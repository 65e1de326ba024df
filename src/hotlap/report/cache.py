"""The cache's entries in a terminal."""

import time
from pathlib import Path
from typing import Any

from hotlap.report import text


def show_cache(document: dict[str, Any]) -> None:
    screen, entries = text.console(), document["entries"]
    grid = text.table("Entry", "Model", "Plans", "Size>", "Last used>")
    for entry in entries:
        grid.add_row(
            f"{entry['section']}/{text.plain(Path(entry['path']).name)}",
            text.plain(entry["model"]),
            ", ".join(Path(plan).stem for plan in entry["plans"]),
            text.size(entry["bytes"]),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"])),
        )
    if entries:
        screen.print(grid)
    total = text.size(sum(entry["bytes"] for entry in entries))
    screen.print(f"{len(entries)} entries, {total}, in {document['cache']}", soft_wrap=True)
