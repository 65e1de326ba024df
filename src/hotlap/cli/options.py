"""Flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from hotlap.errors import InputError

SamplesFlag = Annotated[
    Path | None,
    typer.Option("--samples", metavar="PATH", help="Real inputs: a .npz or .npy file, or a folder of them."),
]
ShapeFlag = Annotated[
    list[str] | None, typer.Option("--shape", metavar="NAME=1x128", help="An input's shape, for generated inputs.")
]
BatchFlag = Annotated[int | None, typer.Option("--batch", metavar="N", help="Rows in one call.")]
MetricFlag = Annotated[str | None, typer.Option("--metric", metavar="top1|cosine", help="Replaces the relative error.")]
DeviceFlag = Annotated[str, typer.Option("--device", metavar="D", help="auto, cpu, gpu, igpu, npu, cuda:1, ...")]
ProviderFlag = Annotated[str | None, typer.Option("--provider", metavar="NAME", help="An ONNX Runtime provider.")]
OptionFlag = Annotated[list[str] | None, typer.Option("--option", metavar="KEY=VALUE", help="A provider's option.")]
MemoryFlag = Annotated[
    str | None, typer.Option("--memory", metavar="LIMIT", help="GPU memory: efficient, balanced, aggressive or a size.")
]
VaiConfigFlag = Annotated[
    Path | None, typer.Option("--vai-config", metavar="FILE", help="VitisAI's configuration, for a Ryzen AI NPU.")
]
CachePathFlag = Annotated[
    Path | None,
    typer.Option("--cache-path", metavar="PATH", help="Where providers keep compiled models. For VitisAI: DIR/KEY."),
]
CompileCacheFlag = Annotated[
    bool | None,
    typer.Option("--compile-cache/--no-compile-cache", show_default=False, help="Keep providers' compiled models."),
]
PmodeFlag = Annotated[
    str | None,
    typer.Option(
        "--pmode",
        metavar="MODE",
        help="A Ryzen AI NPU's power mode: default, powersaver, balanced, performance, turbo.",
    ),
]
CacheFlag = Annotated[Path | None, typer.Option("--cache-dir", metavar="DIR", help="Overrides HOTLAP_CACHE.")]


def parse_shape_flags(flags: list[str] | None) -> dict[str, str] | None:
    shapes = {}
    for flag in flags or ():
        name, equals, sizes = flag.rpartition("=")
        if not (name and equals):
            raise InputError(f"--shape takes NAME=SIZES, such as input_ids=1x128, not {flag!r}.")
        shapes[name] = sizes
    return shapes or None
