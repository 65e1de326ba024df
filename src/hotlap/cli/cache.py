"""`hotlap cache`."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from hotlap.cli.common import JsonFlag, Outcome, VerboseFlag, command
from hotlap.cli.options import CacheFlag

if TYPE_CHECKING:
    from hotlap.system.cache import Entry

app = typer.Typer(
    help="See and free what hotlap has cached. Saved plans do not depend on it.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("list")
def list_(cache_dir: CacheFlag = None, as_json: JsonFlag = False, verbose: VerboseFlag = False) -> None:
    """List the entries, the most recently used first."""
    with command(as_json, verbose) as outcome:
        from hotlap.report.cache import show_cache
        from hotlap.system.cache import list_entries
        from hotlap.system.settings import cache_root

        entries = list_entries(cache_dir)
        outcome.document = {"cache": str(cache_root(cache_dir)), "entries": [_describe(entry) for entry in entries]}
        if not as_json:
            show_cache(outcome.document)


@app.command()
def prune(
    days: Annotated[float, typer.Option(min=0, help="Remove what has not been used for this long.")] = 30,
    max_gb: Annotated[float | None, typer.Option(min=0, help="Also remove the oldest beyond this size.")] = None,
    cache_dir: CacheFlag = None,
    as_json: JsonFlag = False,
    verbose: VerboseFlag = False,
) -> None:
    """Remove old entries."""
    with command(as_json, verbose) as outcome:
        from hotlap.system import cache

        _tell(outcome, as_json, *cache.prune(cache_dir, days=days, max_bytes=None if max_gb is None else max_gb * 1e9))


@app.command()
def clear(cache_dir: CacheFlag = None, as_json: JsonFlag = False, verbose: VerboseFlag = False) -> None:
    """Remove every entry that no running search holds."""
    with command(as_json, verbose) as outcome:
        from hotlap.system import cache

        _tell(outcome, as_json, *cache.prune(cache_dir, max_bytes=-1))


def _describe(entry: "Entry") -> dict[str, Any]:
    return {
        "path": str(entry.path),
        "section": entry.section,
        "model": entry.model,
        "plans": [str(plan) for plan in entry.plans],
        "bytes": entry.size,
        "last_used": entry.last_used,
    }


def _tell(outcome: Outcome, as_json: bool, removed: list["Entry"], busy: list["Entry"]) -> None:
    from hotlap.report.text import size

    freed = sum(entry.size for entry in removed)
    outcome.document = {"removed": len(removed), "freed_bytes": freed, "in_use": len(busy)}
    if not as_json:
        print(f"Removed {len(removed)} entries, freeing {size(freed)}." + f" Left {len(busy)} in use." * bool(busy))
