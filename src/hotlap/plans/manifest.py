"""plan.json: writing it, and reading it back only if it is whole and well formed. docs/plans.md gives the format."""

import json
import re
from pathlib import Path
from typing import Any

from hotlap.backends.registry import get_backend
from hotlap.errors import InputError, brief
from hotlap.model.pytorch.concealed import conceal
from hotlap.model.samples import batch_axis, has_batch_axis
from hotlap.model.signature import Signature
from hotlap.system.files import json_digest, write_json

FORMAT = "hotlap-plan"
FORMAT_VERSION = 2
MODULE_VERSION = 1  # of what a module's plan keeps under "extra"
MANIFEST = "plan.json"
MAX_BYTES = 256 << 20


# A form is a type, None, a tuple of alternatives, a list of its items' form, or an object's keys.
# A key that ends in ? is optional, and * stands for any.
_NUMBER = (int, float)
_VALUES = [{"name": str, "type": str, "shape": ([(int, str, None)], None)}]
_RECIPE = {
    **dict.fromkeys(("name", "backend", "device"), str),
    **dict.fromkeys(("fixed_shapes", "lossy", "calibrated"), bool),
    **dict.fromkeys(("batch", "callers"), int),
    "rewrites": [{"name": str}],
    "options": dict,
    "promise": _NUMBER,
}
_ROUTE = {
    "recipe": _RECIPE,
    "model": str,
    "buckets": [{"*": [int]}],
    "sizes": {"*": [([int], None)]},
    "longest": {"*": [(int, None)]},
    "bounds": {"*": [_NUMBER]},
    "columns": {"*": [[_NUMBER]]},
    "with_nan": [str],
    "shortest": {"*": [(int, None)]},
    "same_size": {"*": {"*": [int]}},
    "with_zeros": [str],
    "batch_axes": {"*": int},
    "switches": {"*": {"width": int, "seen": [str]}},
    "checks": bool,
}
_ADDED_TO_ROUTES_IN_2 = {
    "shortest": {},
    "same_size": {},
    "with_zeros": [],
    "batch_axes": {},
    "switches": {},
    "checks": False,
}
_PIECE = {"file": str, "offset": int, "length": int, "transpose?": [int]}
_PLAN = {
    "format_version": int,
    "kind": str,
    "signature": dict.fromkeys(("inputs", "outputs", "defaults"), _VALUES),
    "routes": [_ROUTE],
    "files": {"*": str},
    "shared": {"*": {"digest": str, "pieces": [_PIECE]}},
    "machine": {"runtimes?": dict},
    "probes": {"errors?": [(*_NUMBER, None)], "tolerance?": _NUMBER, "real_error?": _NUMBER, "kinds?": {"*": str}},
    "report": {"device?": str, "notes?": [str]},
    "extra": dict,
    "state?": {"links": {"*": str}, "shapes": {"*": [int]}},
}
_SUMMARIES = [{"shape": [int], "values": (str, [_NUMBER])}]
_MODULE = {
    "version": int,
    "interface": {
        **dict.fromkeys(("parameters", "output_names", "output_dtypes"), [str]),  # noqa: RUF024 - never changed
        **dict.fromkeys(("defaults", "result"), dict),
        "arguments": [[(str, dict)]],
        "by_position": int,
        "inputs": [{"name": str, "dtype": str, "shape": [(int, str)]}],
        "limits": {"*": [(int, None)]},
    },
    "writes_inputs": bool,
    "finite_inputs?": [int],
    "device": str,
    "gpu": (str, None),
    "weights": str,
    "unused_weights?": [str],
    "fingerprint?": {
        "shapes": [[int]],
        **dict.fromkeys(("code", "constants", "operations"), str),
        "environment": (str, None),
        "tensors": _SUMMARIES,
        "result": _SUMMARIES,
    },
    "stand_ins": [str],
    "machine": dict,
}
_OF_AN_EXPORT = {
    "finite_inputs?": [int],
    "interface?": {"inputs": [{"name": str, "shape": [(int, str)]}], "limits": {"*": [(int, None)]}},
}
_TYPE = re.compile(r"[a-z_]+\([a-z0-9_(),]+\)")


def write_manifest(folder: Path, parts: dict[str, Any]) -> None:
    content = {"format": FORMAT, "format_version": FORMAT_VERSION, **parts}
    write_json(folder / MANIFEST, {**content, "checksum": json_digest(content)})


def read_unchecked(folder: Path) -> dict[str, Any]:
    """Any manifest that says it is a plan's, edited or not."""
    path = folder / MANIFEST
    if not path.is_file():
        raise InputError(f"{folder} is not a plan: it has no {MANIFEST}.")
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a plan's manifest.")
        document = json.loads(path.read_bytes())
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path} cannot be read ({error.strerror}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is cut off or damaged ({brief(error)}). Tune again.") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InputError(f"{path} is not a hotlap plan.")
    return document


def read_manifest(folder: Path) -> dict[str, Any]:
    document = read_unchecked(folder)
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(
            f"{folder} is a version {version} plan, and this hotlap reads up to {FORMAT_VERSION}. Upgrade hotlap."
        )
    if document.pop("checksum", None) != json_digest(document):
        raise InputError(f"{folder / MANIFEST} was edited or damaged, so its checks no longer hold. Tune again.")
    if version == 1 and isinstance(routes := document.get("routes"), list):
        document["routes"] = [{**_ADDED_TO_ROUTES_IN_2, **each} if isinstance(each, dict) else each for each in routes]
    document.setdefault("shared", {})
    fault = _fault(document, _PLAN, "")
    if not fault and document["kind"] == "module" and document["extra"].get("version") not in (MODULE_VERSION, None):
        raise InputError(f"{folder} was written by a newer hotlap. Upgrade hotlap.")
    if fault := fault or _contradiction(document):
        raise invalid(folder, fault)
    for route in document["routes"] if version == 1 else ():
        # Its least peak was a whole call's, which holds for each row only along a true batch axis.
        for spec in Signature.from_json(document["signature"]).inputs:
            axis = batch_axis(spec) or (0 if has_batch_axis(spec) else -1)
            if axis and spec.name in route["bounds"]:
                route["batch_axes"] = {**route["batch_axes"], spec.name: axis}
            # Trimming cuts every input along the tokens to one mask's length.
            tokens = spec.shape[1] if spec.shape and len(spec.shape) > 1 else None
            if isinstance(tokens, str) and {"name": "trim"} in route["recipe"]["rewrites"]:
                tied = route["same_size"]
                route["same_size"] = {**tied, tokens: {**tied.get(tokens, {}), spec.name: [1]}}
    return document


def invalid(folder: Path, fault: str) -> InputError:
    return InputError(f"{folder / MANIFEST} is not a valid plan: {fault}. Tune again.")


def _fault(value: Any, form: Any, where: str) -> str | None:
    """The first place where a value departs from its form."""
    parts: list[tuple[Any, Any, str]] = []
    if isinstance(form, tuple):
        faults = [_fault(value, alternative, where) for alternative in form]
        return faults[0] if all(faults) else None
    if isinstance(form, list) and isinstance(value, list):
        parts = [(item, form[0], f"{where}[{index}]") for index, item in enumerate(value)]
    elif isinstance(form, dict) and "*" in form and isinstance(value, dict):
        parts = [(item, form["*"], f"{where}.{key}") for key, item in value.items()]
    elif isinstance(form, dict) and isinstance(value, dict):
        for key, inner in form.items():
            if (name := key.removesuffix("?")) in value:
                parts.append((value[name], inner, f"{where}.{name}"))
            elif name == key:
                return f"{where}.{key} is missing"[1:]
    elif type(value) is not (type(None) if form is None else form):
        return f"{where[1:]} cannot be {json.dumps(value)[:40]}"
    return next((fault for part in parts if (fault := _fault(*part))), None)


def _interface_fault(interface: dict[str, Any]) -> str | None:
    try:
        conceal(interface, stands_alone=False)
    except (AttributeError, KeyError, RecursionError, StopIteration, TypeError, ValueError) as error:
        return f"extra.interface cannot be read ({brief(error)})"
    return None


def _contradiction(document: dict[str, Any]) -> str | None:
    """What is wrong with a document whose every part has the right type."""
    signature, routes, probes = document["signature"], document["routes"], document["probes"]
    if not routes:
        return "it has no routes"
    if document["kind"] == "module":
        if fault := _fault(document["extra"], _MODULE, ".extra") or _interface_fault(document["extra"]["interface"]):
            return fault
    elif not signature["outputs"]:
        return "it has no outputs"
    elif fault := _fault(document["extra"], _OF_AN_EXPORT, ".extra"):
        return fault
    for spec in (spec for part in ("inputs", "outputs", "defaults") for spec in signature[part]):
        if not _TYPE.fullmatch(spec["type"]):
            return f"'{spec['name']}' cannot have the type {spec['type']!r}"
    if probes.get("errors") and not probes.keys() >= {"tolerance", "kinds"}:
        return "probes.tolerance or probes.kinds is missing"
    inputs = {spec["name"] for spec in signature["inputs"]}
    state = document.get("state", {"links": {}, "shapes": {}})
    for output, name in state["links"].items():
        if output not in (spec["name"] for spec in signature["outputs"]) or name not in inputs:
            return f"its state links '{output}' to '{name}', which are not an output and an input"
        if min(state["shapes"].get(name, [-1]), default=0) < 0:
            return f"the state '{name}' has no shape"
    for index, route in enumerate(routes):
        where, recipe = f"routes[{index}]", route["recipe"]
        if fault := _fault(recipe["options"], get_backend(recipe["backend"]).option_types, f".{where}.recipe.options"):
            return fault
        limits = (
            *route["buckets"],
            *route["same_size"].values(),
            *(route[part] for part in _ROUTE.keys() - {"recipe", "model", "buckets", "same_size", "checks"}),
        )
        if strangers := {name for limit in limits for name in limit} - inputs:
            return f"{where} limits '{min(strangers)}', which is no input"
        if any(len(bounds) != 3 for bounds in route["bounds"].values()):
            return f"each of {where}.bounds must be three numbers"
        if any(switch["width"] < 1 for switch in route["switches"].values()):
            return f"each of {where}.switches must have a width above 0"
        if any(len(rows) != 2 or len(rows[0]) != len(rows[1]) for rows in route["columns"].values()):
            return f"each of {where}.columns must be two lists of one length"
    return None
