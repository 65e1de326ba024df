"""The `hotlap` command. Commands import their work when they run, so that --help stays quick."""

import typer

app = typer.Typer(
    help="Find the fastest correct way to run a model on this hardware, prove it, and keep it.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@app.callback()
def _root() -> None:
    pass


def main() -> None:
    app(prog_name="hotlap")
