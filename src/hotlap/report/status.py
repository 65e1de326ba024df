"""What a command is doing, on stderr: one line that changes on a terminal, plain lines elsewhere."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.live import Live
from rich.text import Text

from hotlap.report import text


@contextmanager
def status() -> Iterator[Callable[[str], None]]:
    screen = text.console(stderr=True)
    if not screen.is_terminal:
        yield lambda message: screen.print(text.plain(message), soft_wrap=True)
        return
    # No spinner: its thread would share the cores that are being timed.
    with Live(console=screen, auto_refresh=False, transient=True) as live:
        yield lambda message: live.update(Text(f"{text.plain(message)}…", "dim"), refresh=True)
