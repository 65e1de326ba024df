"""HTML in which every string is text, unless an element here made it."""

import html
from collections.abc import Iterable, Sequence
from importlib import resources
from typing import Any

from hotlap.report import text
from hotlap.version import __version__

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


class Markup(str):
    """HTML that is already escaped."""


def joined(*children: Any) -> Markup:
    """Children are markup, text, None, or iterables of those."""
    parts = []
    for child in children:
        if isinstance(child, Markup):
            parts.append(child)
        elif isinstance(child, str):
            parts.append(Markup(html.escape(text.plain(child))))
        elif child is not None:
            parts.append(joined(*child))
    return Markup("".join(parts))


def tag(name: str, *children: Any, **attributes: Any) -> Markup:
    """`name` may carry classes, as in "td.number". In an attribute's name, _ stands for -."""
    name, *classes = name.split(".")
    attributes["class"] = " ".join(classes) or None
    listed = "".join(
        f' {key.replace("_", "-")}="{joined(str(value))}"' for key, value in attributes.items() if value is not None
    )
    return Markup(f"<{name}{listed}>{joined(*children)}</{name}>")


def section(title: str, *children: Any, caption: str | None = None) -> Markup:
    return tag("section", tag("h2", title), caption and tag("p.caption", caption), *children)


def tiles(*entries: tuple[str, str, str]) -> Markup:
    """Each is a heading, a figure and its small print."""
    return tag("div.tiles", (tag("div", tag("span", a), tag("strong", b), tag("span", c)) for a, b, c in entries))


def table(titles: Sequence[str], rows: Iterable[Sequence[Any]], marks: Iterable[str] = ()) -> Markup:
    """A title that ends in > is a number's. On a phone each row becomes a card, so cells carry their titles."""
    kinds = [".number" if title.endswith(">") else "" for title in titles]
    titles, classes = [title.rstrip(">") for title in titles], iter(marks)

    def line(row: Sequence[Any]) -> Markup:
        cells = (tag(f"td{k}", cell, data_title=title) for k, title, cell in zip(kinds, titles, row, strict=True))
        return tag(f"tr.{next(classes, 'row')}", cells)

    head = tag("tr", (tag(f"th{kind}", title) for kind, title in zip(kinds, titles, strict=True)))
    return tag("table", tag("thead", head), tag("tbody", map(line, rows)))


def definitions(rows: Iterable[tuple[str, Any]]) -> Markup:
    return tag("dl", ((tag("dt", term), tag("dd", value)) for term, value in rows))


def bullets(lines: Sequence[str], kind: str = "notes") -> Markup | None:
    return tag(f"ul.{kind}", (tag("li", line) for line in lines)) if lines else None


def page(title: str, *children: Any) -> str:
    style = resources.files(__package__).joinpath("style.css").read_text(encoding="utf-8")
    head = Markup(
        '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    )
    body = tag("main", *children, tag("footer", f"Made by hotlap {__version__}"))
    document = tag(
        "html", tag("head", head, tag("title", title), tag("style", Markup(style))), tag("body", body), lang="en"
    )
    return f"<!doctype html>\n{document}\n"
