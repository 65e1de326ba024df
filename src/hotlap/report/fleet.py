"""A cluster's tunes in a terminal."""

from typing import Any

from hotlap.report import text


def show_fleet(results: list[dict[str, Any]]) -> None:
    """One row for each model on each kind of hardware."""
    grid = text.table("Model", "Hardware", "Recipe", "Latency>", "Speed-up>", "Error>", "Plan")
    for result in results:
        names = text.plain(result["model"]), result["hardware"]
        if "failure" in result:
            grid.add_row(*names, "failed", style="red")
            continue
        winner, speed = result["winner"], text.speedup(result["speedup"], result["speedup_interval"])
        figures = text.duration(winner["latency_ms"]), speed, text.error(result["error"])
        grid.add_row(*names, text.plain(winner["recipe"]), *figures, text.plain(result["plan"]))
    screen = text.console()
    screen.print(grid)
    for failure in dict.fromkeys(f"{r['model']}: {r['failure']}" for r in results if "failure" in r):
        screen.print(text.plain(failure), style="red", soft_wrap=True)
