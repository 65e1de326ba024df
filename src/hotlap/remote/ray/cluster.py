"""A Ray cluster as kinds of hardware that take jobs. Ray does the scheduling, the retries and the transfers."""

import contextlib
import re
import tempfile
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from hotlap.errors import DeviceError, HotlapError, brief
from hotlap.remote.job import CODE, Answer, Job, died, read_answer, relay
from hotlap.remote.ray import node
from hotlap.remote.target import Remote

Key = TypeVar("Key", bound=Hashable)

_RETRIES = 3
_POLL_SECONDS = 2.0
_PROBE_SECONDS = 120
_NODE_ID = "ray.io/node-id"


@dataclass(frozen=True)
class Kind:
    """Nodes that are alike in everything that a plan depends on."""

    name: str
    """Fit for a folder's name."""
    node_ids: tuple[str, ...]
    resources: Mapping[str, float]
    machine: Mapping[str, Any]

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "nodes": len(self.node_ids), "resources": self.resources, "machine": self.machine}


class Cluster:
    def __init__(self, ray: Any, remote: Remote, scratch: Path) -> None:
        self._ray, self.remote, self.scratch = ray, remote, scratch
        ray.cloudpickle.register_pickle_by_value(node)
        self._task = ray.remote(node.perform_on_node)

    def kinds(self) -> tuple[list[Kind], list[HotlapError]]:
        """The kinds, and why any node cannot take part. A node with no CPU to give, often the head, is passed over."""
        nodes = {each["NodeID"]: each for each in self._ray.nodes() if each["Alive"] and each["Resources"].get("CPU")}
        if not nodes:
            raise DeviceError(f"{self.remote} has no node with a CPU to run on.")
        probe = Job("machine", seconds=_PROBE_SECONDS)
        alone = {
            name: Kind(f"node {each['NodeManagerHostname']} ({name[:8]})", (name,), _resources(each), {})
            for name, each in nodes.items()
        }
        alike: dict[str, list[tuple[Kind, dict[str, Any]]]] = {}
        failures = []
        for name, outcome in self.perform({name: (probe, kind) for name, kind in alone.items()}, exclusive=False):
            if isinstance(outcome, HotlapError):
                failures.append(outcome)
            else:
                key = repr([outcome.document, alone[name].resources])
                alike.setdefault(key, []).append((alone[name], outcome.document))
        if not alike:
            raise failures[0]
        return _named([alike[key] for key in sorted(alike)]), failures

    def perform(
        self, work: Mapping[Key, tuple[Job, Kind]], exclusive: bool = True
    ) -> Iterator[tuple[Key, Answer | HotlapError]]:
        """Each job's outcome, as it finishes. An exclusive job holds all of its node's CPUs and GPUs."""
        uploads: dict[int, Any] = {}
        pending: dict[Any, Key] = {}
        try:
            for key, (job, kind) in work.items():
                if id(job) not in uploads:
                    files = job.packed(self._fresh_folder())
                    uploads[id(job)] = self._ray.put({name: file.read_bytes() for name, file in files.items()})
                task = self._task.options(
                    num_cpus=kind.resources["CPU"] if exclusive else 0,
                    num_gpus=kind.resources.get("GPU", 0) if exclusive else 0,
                    label_selector={_NODE_ID: f"in({','.join(kind.node_ids)})"},
                    max_retries=_RETRIES,
                )
                seconds = self.remote.timeout or job.seconds
                pending[task.remote(uploads[id(job)], CODE, self.remote.python, seconds)] = key
            while pending:
                for finished in self._ray.wait(list(pending), timeout=_POLL_SECONDS)[0]:
                    key = pending.pop(finished)
                    yield key, self._outcome(finished, work[key][1])
                # Ray would wait for ever for a node that can take the job.
                alive = {each["NodeID"] for each in self._ray.nodes() if each["Alive"]}
                for task, key in list(pending.items()):
                    if not alive.intersection((kind := work[key][1]).node_ids):
                        del pending[task]
                        self._ray.cancel(task, force=True)
                        yield key, DeviceError(f"{self.remote} lost every node of the kind {kind.name}.")
        finally:
            for task in pending:
                with contextlib.suppress(Exception):
                    self._ray.cancel(task, force=True)

    def _outcome(self, task: Any, kind: Kind) -> Answer | HotlapError:
        try:
            status, lines, files = self._ray.get(task, timeout=600)
        except self._ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            return DeviceError(f"The job on {kind.name} failed: {brief(cause)}")
        for line in lines:
            relay(line, None)
        if status is None:
            return DeviceError(f"The job on {kind.name} ran out of time, and was stopped. Raise --remote-timeout.")
        if status:
            return died(kind.name, status, lines)
        folder = self._fresh_folder()
        for name, content in files.items():
            if (path := (folder / name).resolve()).is_relative_to(folder):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        try:
            return read_answer(folder, kind.name)
        except HotlapError as error:
            return error

    def _fresh_folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch)).resolve()


def _resources(description: Mapping[str, Any]) -> dict[str, float]:
    """CPUs, accelerators and the cluster's own labels for hardware, without what differs on every node."""
    kept = {name: amount for name, amount in sorted(description["Resources"].items()) if not name.startswith("node:")}
    return {name: amount for name, amount in kept.items() if not re.search(r"memory$|_group_", name)}


def _named(groups: Sequence[Sequence[tuple[Kind, dict[str, Any]]]]) -> list[Kind]:
    kinds: dict[str, Kind] = {}
    for members in groups:
        first, machine = members[0]
        labels = [name for name in first.resources if name not in ("CPU", "GPU") and ":" not in name]
        words = " ".join([machine["cpu"], f"{machine['cores']}c", *dict.fromkeys(machine["accelerators"]), *labels])
        words = re.sub(r"\((r|tm)\)|\b(processor|cpu|\d+-core)\b|@ \S+", "", words.lower())
        name = stem = "-".join(re.findall(r"[a-z0-9]+", words))[:80]
        number = 1
        while name in kinds:
            number += 1
            name = f"{stem}-{number}"
        kinds[name] = Kind(name, tuple(kind.node_ids[0] for kind, _ in members), first.resources, machine)
    return list(kinds.values())
