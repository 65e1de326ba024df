"""The manual's pages as data, and the commands as they really are."""

import re
import tomllib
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


def install_example_backend(site, monkeypatch):
    """As pip would. Returns its module's name."""
    example = blocks("docs/architecture.md")
    project = tomllib.loads(dict(example)["toml"])["project"]
    ((group, entries),) = project["entry-points"].items()
    ((name, module),) = entries.items()
    info = site / f"{module}-{project['version']}.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (info / "entry_points.txt").write_text(f"[{group}]\n{name} = {module}\n")
    (site / f"{module}.py").write_text("\n".join(text for language, text in example if language == "python"))
    monkeypatch.syspath_prepend(site)
    return module


def reference_rows(heading):
    """The cells of the tables under one of the reference's headings, without their headers."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#|\Z)", read("docs/reference.md"), re.DOTALL | re.MULTILINE)[1]
    rows = re.sub(r"^\|.*\n\|---.*\n", "", section, flags=re.MULTILINE).splitlines()
    return [[cell.strip() for cell in row.split("|")[1:-1]] for row in rows if row.startswith("|")]


def quoted(cell):
    return re.findall(r"`([^`]+)`", cell)
