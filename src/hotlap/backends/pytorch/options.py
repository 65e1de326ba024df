"""The settings of a PyTorch recipe."""

from dataclasses import asdict, dataclass, field
from typing import Literal, Self

from hotlap.backends.recipe import Recipe

NAME = "pytorch"
FINDINGS = "recipe.json"
Bucket = list[list[int]]
"""The shape of each flat input."""


@dataclass(frozen=True)
class Options:
    device: str = "cpu"  # as torch spells it
    precision: Literal["source", "fp32", "tf32", "fp16", "bf16"] = "source"
    """"source" and "tf32" round as far as torch's switches allow, which hotlap never sets. "fp32" does not round."""
    autocast: bool = False  # for a forward that makes float32 tensors of its own, which half weights would refuse
    channels_last: bool = False
    linear: Literal["fp8", "triton"] | None = None
    fused: bool = False  # each layer gets the fastest of several kernels; with the "aot" compiler only
    compiler: Literal["inductor", "aot"] | None = None
    graphs: bool = False
    buckets: list[Bucket] = field(default_factory=list)  # each gets its own compilation or graph

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        return cls(**recipe.options)

    @property
    def half(self) -> bool:
        return self.precision in ("fp16", "bf16")

    @property
    def changes_module(self) -> bool:
        return self.half or self.channels_last or self.linear is not None

    @property
    def has_files(self) -> bool:
        return self.precision == "fp16" or self.compiler is not None

    @property
    def needs_module(self) -> bool:
        """Whether it is built from the live module each time that it is loaded."""
        return self.compiler != "aot"

    def recipe(self, promise: float = 1.0) -> Recipe:
        first = {"source": "eager", "fp32": "fp32"}.get(self.precision, self.precision) + " autocast" * self.autocast
        parts = [
            first if self.precision != "source" or not self.compiler else None,
            "channels last" if self.channels_last else None,
            self.linear and f"{self.linear} linear",
            "fused" if self.fused else None,
            self.compiler and {"inductor": "inductor", "aot": "aot inductor"}[self.compiler],
            "cuda graph" if self.graphs else None,
        ]
        return Recipe(
            "torch " + ", ".join(filter(None, parts)),
            NAME,
            device_label(self.device),
            options=asdict(self),
            lossy=self.half or self.precision == "tf32" or self.linear is not None,
            promise=promise,
        )


def options_if_torch(recipe: Recipe) -> Options | None:
    return Options.of(recipe) if recipe.backend == NAME else None


def is_plain_eager(recipe: Recipe) -> bool:
    return (options := options_if_torch(recipe)) is not None and options == Options(options.device)


def needs_module(recipe: Recipe) -> bool:
    return (options := options_if_torch(recipe)) is not None and options.needs_module


def device_label(torch_device: str) -> str:
    """hotlap's name for a device, which starts with its kind."""
    if torch_device == "cpu":
        return "cpu"
    from hotlap.hardware.detect import chip_for

    chip = chip_for(torch_device)
    return chip.id if chip else f"gpu:{torch_device.partition(':')[2] or 0}"
