"""Which PyTorch recipes are worth a trial, the most promising first."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hotlap.backends.pytorch.options import Bucket, Options
from hotlap.backends.recipe import Recipe

MAX_PACKAGES = 2  # each is a compilation of a minute or so, and a copy of the weights
FP8_LEAST_TOLERANCE = 0.02  # three bits of mantissa cost about 4% in a single layer
_GPU_PROMISE = 10.0


@dataclass(frozen=True)
class Traits:
    """What the proposals depend on: the module, the request and the device."""

    device: str
    buckets: list[Bucket]
    may_lose_precision: bool
    tolerance: float
    float32: bool = True
    has_conv: bool = False
    has_wide_linear: bool = False
    has_recurrence: bool = False
    traceable: bool = True  # one graph of tensor operations stands for the whole call
    replayable: bool = True  # and no value on the host, random or given, feeds it
    native_bf16: bool = False
    has_tf32: bool = False
    has_fp8: bool = False
    has_triton_linear: bool = False
    has_fusion: bool = False
    has_aot: bool = True


def propose(traits: Traits) -> list[Recipe]:
    on_cpu = traits.device == "cpu"
    found: dict[str, Recipe] = {}
    for options, promise in _on_cpu(traits) if on_cpu else _on_gpu(traits):
        recipe = options.recipe(promise * (1 if on_cpu else _GPU_PROMISE))
        found.setdefault(recipe.key, recipe)
    return sorted(found.values(), key=lambda recipe: -recipe.promise)


def _compiled(options: Options, traits: Traits) -> Options:
    """Ahead of time where that is possible, since such a plan loads without compiling and without the module."""
    if traits.has_aot and traits.traceable and traits.replayable and traits.buckets:
        return replace(options, compiler="aot", buckets=traits.buckets[:MAX_PACKAGES])
    # torch.compile leaves code alone under the mode that keeps fp32 from rounding.
    precision = "source" if options.precision == "fp32" else options.precision
    return replace(options, precision=precision, compiler="inductor", buckets=traits.buckets)


def _on_cpu(traits: Traits) -> Iterator[tuple[Options, float]]:
    # Below the ONNX recipes, which are mostly faster and always quicker to try.
    plain = Options()
    yield _compiled(plain, traits), 0.9
    if traits.has_conv:
        yield replace(plain, channels_last=True), 0.95
    if traits.native_bf16 and traits.may_lose_precision and traits.float32:
        yield _compiled(replace(plain, precision="bf16", autocast=True), traits), 0.85


def _on_gpu(traits: Traits) -> Iterator[tuple[Options, float]]:
    graphs = traits.device.startswith("cuda") and traits.traceable and traits.replayable and bool(traits.buckets)
    plain = Options(traits.device, graphs=graphs, buckets=traits.buckets if graphs else [])
    # Inductor unrolls a recurrent layer, which takes long and loses to cuDNN.
    compiling = 0.3 if traits.has_recurrence else 0.9
    exact = replace(plain, precision="fp32" if traits.has_tf32 and traits.float32 else "source")
    yield exact, 2.6
    yield _compiled(exact, traits), 1.5 * compiling
    yield replace(exact, graphs=False, buckets=[]), 1.0
    if not (traits.may_lose_precision and traits.float32):
        return
    if traits.has_tf32:
        yield replace(plain, precision="tf32"), 2.5
    fp16 = replace(plain, precision="fp16", channels_last=traits.has_conv)
    yield fp16, 5.0
    if (compiled := _compiled(fp16, traits)).compiler == "aot" and traits.has_fusion and not traits.has_recurrence:
        yield replace(compiled, fused=True), 4.8
    yield compiled, 5.0 * compiling
    yield replace(fp16, autocast=True), 2.2
    if traits.native_bf16:
        yield replace(fp16, precision="bf16"), 2.1
    if traits.has_triton_linear and traits.has_wide_linear:
        yield replace(fp16, linear="triton"), 2.05
    if traits.has_fp8 and traits.has_wide_linear and traits.tolerance >= FP8_LEAST_TOLERANCE:
        yield _compiled(replace(fp16, linear="fp8"), traits), 4.0 * compiling
    # For a module that torch.export or a graph capture turns down.
    yield replace(fp16, compiler="inductor", buckets=traits.buckets), 2.0 * compiling
    yield replace(fp16, graphs=False, buckets=[]), 1.6


def vary(recipe: Recipe, traits: Traits) -> list[Recipe]:
    """Single changes to a recipe that did well."""
    options = Options.of(recipe)
    changes = []
    if not options.compiler and options.linear is None and not traits.has_recurrence:
        changes.append(_compiled(options, traits))
    if traits.has_conv and not options.compiler:  # Inductor chooses layouts by itself
        changes.append(replace(options, channels_last=not options.channels_last))
    return [changed.recipe(recipe.promise) for changed in changes]
