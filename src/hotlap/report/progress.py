"""A search's progress on stderr: a live display on a terminal or in a notebook, and plain lines elsewhere."""

import time
from typing import Any

from rich.console import Group, RenderableType
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from hotlap.report import text
from hotlap.report.tuning import trial_table
from hotlap.sources.request import Progress

_RECENT_TRIALS = 8


class TerminalProgress(Progress):
    def __init__(self, *, only_live: bool = False) -> None:
        """With `only_live`, nothing is written to a pipe or a file: a library's caller did not ask for a log."""
        self._screen = text.console(stderr=True)
        self._is_live = self._screen.is_terminal or self._screen.is_jupyter
        self._writes_lines = not (self._is_live or only_live)
        self._started = time.monotonic()
        self._stage, self._budget = "", 0.0
        self._trials: list[dict[str, Any]] = []
        self._spinner = Spinner("dots", style="cyan")
        # Few redraws: the display shares its cores with what is being timed.
        self._live = Live(console=self._screen, get_renderable=self._render, transient=True, refresh_per_second=2)

    def __enter__(self) -> "TerminalProgress":
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._live.stop()

    def stage(self, message: str) -> None:
        self._stage = text.plain(message)
        # Silent until the first trial is in, so that bad input gets its one sentence and nothing else.
        if (self._trials or self._budget or "Waiting" in message) and not message.startswith("Trying"):
            self._say(self._stage)

    def budget(self, seconds: float) -> None:
        self._budget = seconds

    def trial(self, trial: dict[str, Any]) -> None:
        self._trials.append(trial)
        parts = [text.duration(trial["latency_ms"]), text.speedup(trial["speedup"])]
        parts.append(trial["reason"] or f"error {text.error(trial['error'])}")
        self._say(text.plain(f"{trial['recipe']}: {', '.join(filter(None, parts))}"))

    def _say(self, line: str) -> None:
        if self._writes_lines:
            self._screen.print(f"[{time.monotonic() - self._started:4.0f} s] {line}", soft_wrap=True)

    def _render(self) -> RenderableType:
        clock = f"{time.monotonic() - self._started:.0f} s" + (
            f" of at most {self._budget:.0f}" if self._budget else ""
        )
        self._spinner.update(text=Text.assemble(self._stage, (f"  {clock}", "dim")))
        recent = self._trials[-_RECENT_TRIALS:]
        return Group(trial_table(recent), self._spinner) if recent else self._spinner
