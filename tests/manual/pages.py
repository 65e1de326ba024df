"""The manual's pages as data, and the commands as they really are."""

import re
from pathlib import Path

import typer

from hotlap.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PROGRAM = typer.main.get_command(app)


def _leaves(group, prefix=""):
    for name, command in group.commands.items():
        yield from _leaves(command, f"{name} ") if hasattr(command, "commands") else [(prefix + name, command)]


COMMANDS = dict(_leaves(PROGRAM))


def flags_of(command):
    return {flag for option in command.params for flag in (*option.opts, *option.secondary_opts) if flag[0] == "-"}


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page):
    """Each fenced block's language and text."""
    return re.findall(r"^```(\w*)\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def reference_rows(heading):
    """The cells of the tables under one of the reference's headings, without their headers."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", read("docs/reference.md"), re.DOTALL | re.MULTILINE)[1]
    rows = re.sub(r"^\|.*\n\|---.*\n", "", section, flags=re.MULTILINE).splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows if row.startswith("|")]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)
