"""What a backend is given and what it returns. Provisional: it may change between releases."""

import mmap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from hotlap.backends.recipe import Recipe, Step
from hotlap.backends.request import DeviceRequest
from hotlap.hardware.cpu import Cpu
from hotlap.model.signature import Feed, Shapes, Signature
from hotlap.rewrites.survey import GraphSummary

Run = Callable[[list[str], Feed, Any], list[Any]]
"""(output names, a valid feed, ONNX Runtime's run options or None) -> outputs that the caller owns. Thread-safe."""
Shortcut = Callable[[Feed], list[Any] | None]
"""The quickest call for one set of shapes. It gives every output, or None to leave the feed to `Run`."""


@dataclass(frozen=True)
class Target:
    """The model to build."""

    path: Path
    """The source after the recipe's rewrites."""
    signature: Signature
    shapes: Shapes | None = None
    """Set when the build will see these input shapes only."""
    request: DeviceRequest = field(default_factory=DeviceRequest)
    module: Any = None
    """The PyTorch module, for a backend that starts from one."""
    plan: Path | None = None
    """The folder of the plan that the recipe came from, which a stranger may have written."""
    forked: bool = False
    """This process inherited a built model from its parent, after which most drivers cannot be used."""


@dataclass(frozen=True)
class InPlace:
    """A call, for one set of shapes, that writes into the arrays that it is given."""

    inputs: list[str]
    outputs: dict[str, tuple[tuple[int, ...], Any]]
    """Each one's shape and type."""
    call: Callable[[list[Any]], bool]
    """It takes the inputs and then the outputs, in those orders. False if it cannot take these arrays or values."""


@dataclass(frozen=True)
class Runner:
    run: Run
    details: dict[str, Any] = field(default_factory=dict)
    """Facts for the report, as JSON: placement, cache hits, the precision really used."""
    checks: bool = False
    """It also gives CHECKS_OUTPUT, whatever its route says."""
    shortcut: Callable[[Shapes], Shortcut | None] = lambda shapes: None
    session: Any = None
    """ONNX Runtime's InferenceSession, if `run` calls one."""
    in_place: Callable[[Shapes], InPlace | None] = lambda shapes: None


@dataclass(frozen=True)
class Scene:
    """What a backend proposes recipes from."""

    survey: GraphSummary
    signature: Signature
    cpu: Cpu
    request: DeviceRequest
    goal: str
    latency: float
    """The baseline's, in seconds."""
    may_lose_precision: bool
    """There are real samples to vouch for it."""
    may_calibrate: bool
    """And enough of them to fit anything to."""
    has_common_shapes: bool
    """Most calls have one of a few shapes, and the model's own are dynamic."""
    is_strict: bool = False
    """The tolerance must hold on inputs unlike the samples too, which int8 seldom manages."""
    may_round: bool = False
    """A precision that is fitted to nothing, and loses very little, can be checked even without real samples."""
    module: Any = None
    """What the source knows about a PyTorch module, for the backend that starts from it."""
    passed: Sequence[tuple[Recipe, float]] = ()
    """The recipes that have passed so far, the best first, each with its speed-up."""

    @property
    def fixes_shapes(self) -> bool:
        """Whether a build for each common shape can pay. Trimming makes the shapes depend on the data again."""
        return self.has_common_shapes and not self.survey.trims_padding

    @property
    def is_brief(self) -> bool:
        """A call is so short that overheads outweigh layout and memory traffic."""
        return self.latency < 1e-3


class Code(NamedTuple):
    """Something in a plan that runs with the user's rights when it is loaded."""

    what: str
    digests: list[str]
    """A file's is checked against the file before it is opened."""


class StoredRoute(Protocol):
    """A route's files in a plan."""

    @property
    def main_file(self) -> str: ...

    @property
    def digests(self) -> Mapping[str, str]:
        """Of the files in the route's folder, by their names there."""

    def read(self, function: Callable[[Path], Any]) -> Any:
        """Call `function` with the main file, which may be of any content."""


@dataclass(frozen=True)
class Standalone:
    """How a program with no hotlap in it runs a recipe."""

    runtime: Literal["onnxruntime", "openvino", "executorch"]
    settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, bytes] = field(default_factory=dict)
    """To write beside the model."""


class LayerGroup(Protocol):
    """Layers that change precision together."""

    kind: str
    work: float
    values: float
    squared_errors: dict[str, float]


ModeCosts = dict[str, tuple[float, float]]
"""Each precision mode's time and squared error, the coarsest first."""
OperatorTimes = list[list[tuple[str, float]]]
"""For each of several runs, the operators that ran, with their microseconds."""


def compiled_nodes(recipe: Recipe, stored: StoredRoute, given: Collection[str]) -> list[Code]:
    """ONNX's EPContext nodes, found by name anywhere in the file, so that no subgraph or function can hide one."""

    def has_one(path: Path) -> bool:
        if not path.stat().st_size:
            return False
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            return content.find(b"EPContext") >= 0

    return [Code("compiled EPContext nodes", list(stored.digests.values()))] if stored.read(has_one) else []


@dataclass(frozen=True)
class Backend:
    """The members of a backend's module. It needs the first three, and the rest have defaults."""

    build: Callable[[Target, Recipe], Runner]
    """Raises DeviceError when the runtime or device is missing. Any other error is a failed trial."""
    propose: Callable[[Scene], list[Recipe]]
    """The different ways to run the model that are worth a trial."""
    vary: Callable[[Recipe, Scene], list[Recipe]]
    """Single changes of settings to a recipe that did well. Each that wins is varied again."""

    # Searching
    takes: Literal["onnx", "module", "program"] = "onnx"
    """What it runs: an ONNX graph, the PyTorch module itself, or a program that it lowers the module to."""
    refusal: Callable[[Recipe, Scene], str | None] = lambda recipe, scene: None
    """Why a recipe gets no trial. Raises DeviceError for a lack that trying again would not change."""
    compiled_file: Callable[[Recipe], str | None] = lambda recipe: None
    """The name of the file that `compile` makes for this recipe, which is then what `build` is given."""
    compile: Callable[[Target, Recipe, list[Feed], Path], dict[str, Any]] = lambda target, recipe, samples, folder: {}
    """Writes that file and any others into the folder, which the plan keeps. Returns facts for the report."""
    mixable_rewrites: Mapping[str, str] = field(default_factory=dict)
    """Its rewrites that take `modes`, a precision for each layer, each with the one whose `forms` show the errors."""
    mode_costs: Callable[[LayerGroup, Step], ModeCosts] = lambda group, step: {}
    """The modes that such a rewrite has for these layers, short of fp32."""
    is_faithful: bool = False
    """At full precision it gives the source's NaN, integers and errors, so that its calls need no checks."""
    checks_own_ranges: Callable[[Recipe], bool] = lambda recipe: False
    """At this recipe's precision too, for inputs of any size."""
    has_own_checks: bool = False
    """It gives CHECKS_OUTPUT by itself, which is false for a call that it might answer otherwise than the source."""

    # Loading a plan
    option_types: Any = dict
    """What a stored recipe's options must look like, in the notation of plans/manifest.py."""
    packages: Collection[str] = ()
    """Those whose versions its answers depend on. With another, a plan checks itself again."""
    identity: Callable[[Recipe, DeviceRequest], dict[str, Any]] = lambda recipe, request: {}
    """What else they depend on here, to compare with the recipe's option "made_on"."""
    is_portable: bool = False
    """Its files give the same answers wherever they load."""
    takes_threads: bool = False
    """`build` sizes its pool by `threads.thread_count`. Otherwise `load` refuses `threads`."""
    finds_device: bool = False
    """`build` looks for the device that was asked for, and if that fails the plan's next route serves."""
    code_in: Callable[[Recipe, StoredRoute, Collection[str]], list[Code]] = compiled_nodes
    """What building a stored recipe would run. An option that the caller gives replaces the recipe's."""

    # Other commands
    standalone: Callable[[Target, Recipe], Standalone] | None = None
    """For `hotlap export`. None if it runs only in Python."""
    profile: Callable[[Target, Recipe, Feed], OperatorTimes] | None = None
    """For `hotlap inspect --profile`."""
