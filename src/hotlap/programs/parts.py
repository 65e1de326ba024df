"""The tuned models that stand in for a program's own, in the program and on disk."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap import generation
from hotlap.backends.request import DeviceRequest
from hotlap.errors import InputError, brief
from hotlap.plans.model import Model
from hotlap.plans.plan import check_destination, is_plan
from hotlap.plans.privacy import without_secrets
from hotlap.programs.site import Override, Site, override_of
from hotlap.system.files import json_digest, replacing_folder, write_json
from hotlap.system.permissions import ANYONE

MANIFEST, FORMAT, FORMAT_VERSION = "program.json", "hotlap-program", 1
GENERATOR_SUFFIX = ".generator"


@dataclass(frozen=True, eq=False)
class Part:
    """One kind of call to one of the program's models."""

    site: Site
    model: Model


def by_site(parts: Sequence[Part]) -> dict[Site, list[Model]]:
    models: dict[Site, list[Model]] = {}
    for part in parts:
        models.setdefault(part.site, []).append(part.model)
    return models


def swap_in(parts: Sequence[Part]) -> list[Override]:
    """All are in place before any notes how its module looks, since one may lie inside another."""
    models = by_site(parts)
    swap_out(list(filter(None, map(override_of, models))))
    overrides = [Override(site) for site in models]
    try:
        for override in overrides:
            override.put_in()
        for override in overrides:
            override.answer = override.site.answer_with(models[override.site])
    except BaseException:
        swap_out(overrides)
        raise
    return overrides


def swap_out(overrides: Sequence[Override]) -> None:
    for override in overrides:
        override.take_out()


@contextmanager
def swapped(parts: Sequence[Part]) -> Iterator[None]:
    overrides = swap_in(parts)
    try:
        yield
    finally:
        swap_out(overrides)


@contextmanager
def followed(parts: Sequence[Part], checks: bool) -> Iterator[None]:
    """Swapped, for a run that is compared with the recorded one, or timed against it."""
    with swapped(parts), ExitStack() as stack:
        for part in parts:
            stack.enter_context(part.site.following(part.model, checks))
        yield


def save_parts(parts: Sequence[Part], report: dict[str, Any], folder: Path) -> Path:
    folder = _destination(folder)
    readers = ANYONE
    for part in parts:
        readers &= part.site.readers(part.model)
    with replacing_folder(folder, readers) as scratch:
        for number, part in enumerate(parts):
            part.site.save(part.model, scratch / _plan_name(number, part.site.suffix))
        document = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "parts": [_entry(part.site) for part in parts],
            "report": without_secrets(report),
        }
        write_json(scratch / MANIFEST, {**document, "checksum": json_digest(document)})
    return folder


def _entry(site: Site) -> dict[str, Any]:
    return {"name": site.name, "kind": site.kind, "digest": site.digest(), "may_train": site.may_train}


def _plan_name(number: int, suffix: str) -> str:
    return f"part-{number + 1}{suffix}"


def _destination(folder: Path) -> Path:
    """Nothing is replaced but an earlier save."""
    folder = folder.expanduser().resolve()
    if not (folder / MANIFEST).is_file():
        if is_plan(folder) and folder.exists() and any(folder.iterdir()):
            raise InputError(f"{folder} is one model's plan, so it was left alone. Choose another name.")
        return check_destination(folder)
    suffixes = [
        GENERATOR_SUFFIX if each["kind"] == "generator" else Site.suffix for each in _read_manifest(folder)["parts"]
    ]
    own = [_plan_name(number, suffix) for number, suffix in enumerate(suffixes)]
    if others := sorted(set(os.listdir(folder)) - {MANIFEST, ".DS_Store", *own}):  # noqa: PTH208
        raise InputError(f"{folder} also holds {others[0]}, which would be lost. Move it, or choose another name.")
    for name in own:
        if name.endswith(Site.suffix):
            check_destination(folder / name)
        elif stray := _stray_file(folder / name):
            raise InputError(f"{stray} would be lost. Move it, or choose another name.")
    return folder


def _stray_file(generator: Path) -> Path | None:
    from hotlap.native.decoder import STAGES

    files = (each for each in generator.rglob("*") if each.is_file() and each.name != ".DS_Store")
    own = (generation.MANIFEST, *STAGES)
    return next((each for each in files if each.relative_to(generator).as_posix() not in own), None)


def _read_manifest(folder: Path) -> dict[str, Any]:
    if not (folder / MANIFEST).is_file():
        advice = "Open one model's plan with hotlap.load" if is_plan(folder) else "Make them with accelerate(...).save"
        raise InputError(f"{folder} holds no plans of a program. {advice}.")
    try:
        document = json.loads((folder / MANIFEST).read_bytes())
        if document["format"] == FORMAT and document["format_version"] > FORMAT_VERSION:
            raise InputError(f"{folder} was saved by a newer hotlap. Upgrade, or accelerate the program again.")
        if document.pop("checksum") != json_digest(document):
            raise ValueError("it has changed since it was written")
    except InputError:
        raise
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / MANIFEST} is damaged ({brief(error)}). Copy it again.") from error
    return document


def open_parts(folder: Path, sites: Sequence[Site], request: DeviceRequest) -> tuple[list[Part], dict[str, Any]]:
    """With the report that they were saved with."""
    folder = folder.expanduser().absolute()
    document, named, parts = _read_manifest(folder), {(site.name, site.kind): site for site in sites}, []
    # A generator was judged by itself, so the only one may move, as out of a pipeline.
    saved = [entry["name"] for entry in document["parts"] if entry["kind"] == "generator"]
    present = [site for site in sites if site.kind == "generator"]
    if len(saved) == len(present) == 1:
        named[saved[0], "generator"] = present[0]
    for number, entry in enumerate(document["parts"]):
        if not (site := named.get((entry["name"], entry["kind"]))):
            raise InputError(
                f"{folder} has a plan for the {entry['kind']} {entry['name']}, which this program lacks. Give the same "
                "kind of object as when it was tuned, and `run` too if the program loads its models on first use."
            )
        if reason := site.obstacle():
            raise InputError(f"{site.name} {reason}.")
        if site.digest() != entry["digest"]:
            raise InputError(
                f"The weights or layers of {site.name} differ from those that {folder} was made for. "
                "Load the same ones, in the same dtype, or accelerate it again."
            )
        site.may_train = entry["may_train"]
        parts.append(Part(site, site.load(folder / _plan_name(number, site.suffix), request)))
    return parts, document["report"]
