"""Many models, each tuned once for every kind of hardware in a Ray cluster."""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hotlap.errors import HotlapError, InputError
from hotlap.remote.job import Job
from hotlap.remote.ray.cluster import Cluster, Kind
from hotlap.remote.ray.connect import open_cluster
from hotlap.remote.target import Remote, tell
from hotlap.remote.tuning import check_request, prepare
from hotlap.search.run import Tuned
from hotlap.sources.request import Progress, Request
from hotlap.sources.source import InputRequest, Source


@dataclass(frozen=True)
class FleetResult:
    index: int
    """Of the model."""
    kind: Kind
    outcome: Tuned | HotlapError


def tune_fleet(
    cluster: Cluster,
    kinds: Sequence[Kind],
    models: Sequence[Callable[[], Source]],
    inputs: InputRequest,
    request: Request,
    progress: Progress,
) -> Iterator[FleetResult]:
    """Results as they finish. One model's failure, or one node's, does not stop the rest."""
    prepared = {}
    # Every reference is made before any job starts, since this machine may be one of the nodes.
    for index, read in enumerate(models):
        try:
            check_request(request)
            scratch = Path(tempfile.mkdtemp(dir=cluster.scratch))
            prepared[index] = prepare(read(), inputs, request, cluster.remote, progress, scratch)
        except HotlapError as error:
            yield from (FleetResult(index, kind, error) for kind in kinds)
    work = {(index, at): (each.job, kind) for index, each in prepared.items() for at, kind in enumerate(kinds)}
    nodes = sum(len(kind.node_ids) for kind in kinds)
    tell(f"Tuning {len(prepared)} model(s) for {len(kinds)} kind(s) of hardware, on {nodes} node(s)")
    for done, ((index, at), answer) in enumerate(cluster.perform(work), 1):
        outcome: Tuned | HotlapError
        try:
            if isinstance(answer, HotlapError):
                raise answer
            outcome = prepared[index].collect(answer, {"target": str(cluster.remote), "hardware": kinds[at].name})
        except HotlapError as error:
            outcome = error
        how = "failed" if isinstance(outcome, HotlapError) else f"{outcome.plan.report['speedup']:.2f}×"
        tell(f"{done} of {len(work)}: {prepared[index].graph.path.name} on {kinds[at].name}: {how}")
        yield FleetResult(index, kinds[at], outcome)


def tune_on_one_kind(
    source: Source, inputs: InputRequest, request: Request, remote: Remote, progress: Progress
) -> Tuned:
    """For `hotlap.tune`, which returns one model."""
    with open_cluster(remote) as cluster:
        kinds, left_out = cluster.kinds()
        if left_out:
            raise left_out[0]
        if len(kinds) > 1:
            raise InputError(
                f"{remote} has {len(kinds)} kinds of hardware ({', '.join(kind.name for kind in kinds)}), and "
                "hotlap.tune returns one model. The command `hotlap tune` gives a plan for each."
            )
        (result,) = tune_fleet(cluster, kinds, [lambda: source], inputs, request, progress)
    if isinstance(result.outcome, HotlapError):
        raise result.outcome
    return result.outcome


def survey_fleet(remote: Remote, job: Job) -> dict[str, Any]:
    """The JSON of `hotlap devices`, with each kind's devices once."""
    with open_cluster(remote) as cluster:
        kinds, failures = cluster.kinds()
        outcomes = dict(cluster.perform({kind.name: (job, kind) for kind in kinds}))
    devices, problems = [], []
    for kind in kinds:
        if isinstance(outcome := outcomes[kind.name], HotlapError):
            failures.append(outcome)
        else:
            devices += [{**device, "hardware": kind.name} for device in outcome.document["devices"]]
            problems += outcome.document["problems"]
    problems += [{"reason": str(failure).rstrip("."), "fix": "repair that node"} for failure in failures]
    hardware = [kind.to_json() for kind in kinds]
    return {"devices": devices, "problems": problems, "target": str(remote), "fleet": hardware}
