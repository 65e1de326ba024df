"""Flags that several commands take."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from hotlap.errors import InputError

Group = dict[str, Any]
"""Flags that go together, by the public functions' keywords. Each is None unless given, or False if a plain switch."""
_Command = TypeVar("_Command", bound=Callable[..., None])


def choice(name: str, metavar: str, values: str, help: str) -> Any:
    """A flag whose values the shell completes. The public function checks them."""
    return typer.Option(name, metavar=metavar, help=help, autocompletion=lambda: values.split())


def device(help: str) -> Any:
    return choice("--device", "D", "auto cpu gpu igpu npu cuda", help)


_PROVIDERS = "cpu coreml cuda directml migraphx openvino openvino-native qnn tensorrt tensorrt-rtx vitisai webgpu"
_MEMORY_HELP = "GPU memory: efficient, balanced, aggressive or a size."
_POWER_MODES = "default powersaver balanced performance turbo"
SAMPLE_KINDS = "lines of text, a table, a .npz or .npy file, or a folder of pictures, sound or arrays."

SamplesFlag = Annotated[
    Path | None,
    typer.Option("--samples", metavar="PATH", help=f"Real inputs: {SAMPLE_KINDS}"),
]
ColumnFlag = Annotated[
    list[str] | None,
    typer.Option("--column", metavar="NAME", help="A table's column that is the input. Repeat it for several."),
]
ShapeFlag = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="An input's shape, for generated inputs.")
]
BatchFlag = Annotated[int | None, typer.Option("--batch", metavar="N", help="Rows in one call.")]
ToleranceFlag = Annotated[
    float | None,
    typer.Option("--tolerance", metavar="X", help="The relative error allowed: 0.01 with samples, 0.0001 without."),
]
MetricFlag = Annotated[str | None, choice("--metric", "top1|cosine", "top1 cosine", "Replaces the relative error.")]
DeviceFlag = Annotated[str, device("auto, cpu, gpu, igpu, npu, cuda:1, ...")]
HtmlFlag = Annotated[Path | None, typer.Option("--html", metavar="FILE", help="Also write a self-contained page.")]
CacheFlag = Annotated[Path | None, typer.Option("--cache-dir", metavar="DIR", help="Overrides HOTLAP_CACHE.")]

MODULE: Group = {
    "weights": Annotated[
        Path | None, typer.Option(metavar="PATH", help="A module's state dict: a file, or a folder of shards.")
    ],
    "allow_pickle": Annotated[
        bool, typer.Option("--allow-pickle", help="Open pickled objects, which can run code. For files you trust.")
    ],
}
CODE: Group = {
    "allow_code": Annotated[
        bool, typer.Option("--allow-code", help="Run a plan's or a repository's own code. For those you trust.")
    ]
}
DEVICE_SETUP: Group = {
    "provider": Annotated[str | None, choice("--provider", "NAME", _PROVIDERS, "An ONNX Runtime provider.")],
    "options": Annotated[list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="A provider's option.")],
    "memory": Annotated[str | None, choice("--memory", "LIMIT", "efficient balanced aggressive", _MEMORY_HELP)],
    "vai_config": Annotated[
        Path | None, typer.Option(metavar="FILE", help="VitisAI's configuration, for a Ryzen AI NPU.")
    ],
    "cache_path": Annotated[
        Path | None, typer.Option(metavar="PATH", help="Where providers keep compiled models. For VitisAI: DIR/KEY.")
    ],
    "compile_cache": Annotated[
        bool | None,
        typer.Option("--compile-cache/--no-compile-cache", show_default=False, help="Keep providers' compiled models."),
    ],
    "cache_dir": CacheFlag,
}
POWER: Group = {
    "pmode": Annotated[
        str | None,
        choice("--pmode", "MODE", _POWER_MODES, f"A Ryzen AI NPU's power mode: {_POWER_MODES.replace(' ', ', ')}."),
    ]
}


def taking(*groups: Group) -> Callable[[_Command], _Command]:
    """Give a command these groups of flags, which reach it in its `**shared`. Its keyword-only flags come last."""

    def add_to(command: _Command) -> _Command:
        own = inspect.signature(command).parameters.values()
        added = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False if flag.__origin__ is bool else None,
                annotation=flag,
            )
            for group in groups
            for name, flag in group.items()
        ]
        parameters = sorted([*added, *own], key=lambda parameter: parameter.kind)[:-1]
        command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return add_to


def keywords(shared: dict[str, Any]) -> dict[str, Any]:
    """A command's `**shared`, as a public function takes them."""
    from hotlap.backends.providers.choice import parse_options

    return {**shared, "options": parse_options(shared["options"])}


def parse_shape_flags(flags: list[str] | None) -> dict[str, str] | None:
    shapes = {}
    for flag in flags or ():
        name, equals, sizes = flag.rpartition("=")
        if not (name and equals):
            raise InputError(f"--shape takes NAME=SIZES, such as input_ids=1x128, not {flag!r}.")
        shapes[name] = sizes
    return shapes or None


def parse_state_flags(flags: list[str] | None) -> dict[str, str] | None:
    if not flags or flags == ["none"]:
        return {} if flags else None
    links: dict[str, str] = {}
    for flag in flags:
        output, _, name = flag.partition("=")
        if not (output and name):
            raise InputError(f"--state takes OUTPUT=INPUT, such as next_state=state, or none by itself, not {flag!r}.")
        if links.setdefault(output, name) != name:
            raise InputError(f"The output '{output}' cannot feed both '{links[output]}' and '{name}'.")
    return links
