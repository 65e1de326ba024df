"""Exported modules and plans in a terminal."""

from typing import Any

from hotlap.report import text

_MOST_SHAPES = 8


def _error(result: dict[str, Any]) -> str:
    return "not checked" if result["error"] is None else text.error(result["error"])


def show_exports(results: list[dict[str, Any]]) -> None:
    if len(results) == 1:
        (result,) = results
        how = "ExecuTorch" if result.get("delegation") else f"opset {result['opset']}, {result['exporter']} exporter"
        print(f"Wrote {result['path']} ({how})")
        for name, shape in result["inputs"].items():
            print(f"  input   {name} [{', '.join(map(str, shape))}]")
        for name in result["outputs"]:
            print(f"  output  {name}")
        sizes = "; ".join(f"{axis} {', '.join(map(str, each))}" for axis, each in result["checked_sizes"].items())
        if result.get("delegation"):
            from hotlap.model.executorch.lowering import Delegation

            print(Delegation(**result["delegation"]))
        print(f"Error against eager mode: {_error(result)}" + (f", checked at {sizes}" if sizes else ""))
        return
    table = text.table("module", "result", "exporter", "error", "file")
    for result in results:
        details = (result["exporter"], _error(result), result["path"]) if result["status"] == "ok" else ()
        table.add_row(result["module"], result["status"], *details)
    text.console().print(table)
    for result in results:
        if result["status"] != "ok":
            print(f"{result['module']}: {result['reason']}")


def show_exported_plan(result: dict[str, Any]) -> None:
    for route in result["passed_over"]:
        print(f"'{route['recipe']}' needs hotlap, because {route['reason']}.")
    library = result["library"]
    print(f"Exported '{result['recipe']}'" + (f" for {library['cpu']} on {library['system']}" if library else ""))
    for file in result["files"]:
        print(f"Wrote {file}")
    if not library:
        print("The exported model raises for a call outside any limits under checked_for in settings.json.")
        return
    for sizes in filter(None, library["shapes"][:_MOST_SHAPES]):
        print(
            text.plain(
                "It takes " + ", ".join(f"{axis} {each.replace('*', 'of any size')}" for axis, each in sizes.items())
            )
        )
    more = ["Its header lists more shapes."] * (len(library["shapes"]) > _MOST_SHAPES)
    for line in (*more, *library["notes"], *["Its answers were checked against Python's."] * library["checked"]):
        print(text.plain(line))
    print(f"To build the example, in that folder: {library['build']}")
