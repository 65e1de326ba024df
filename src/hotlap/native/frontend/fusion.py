"""Joining steps into the nodes that kernels run.

No activation or norm is matched by its spelling: any run of steps with one result becomes one expression. The only
pattern is attention, which is two products with a softmax between them.
"""

import heapq
from typing import Any

from hotlap.native.expressions import REDUCTIONS, Step
from hotlap.native.frontend.graph import FOREIGN, Graph, Part
from hotlap.native.kernels.attention import WIDEST_HEAD
from hotlap.native.kernels.elementwise import OPERATIONS

_MOST_STEPS = 40
_PRODUCTS = ("Linear", "Convolution")
_ON_SCORES = {"Add", "Sub", "Mul", "Div", "Where", "Max", "Min", "Tanh"}


def fuse(graph: Graph) -> None:
    readers, writers = graph.readers(), graph.writers()
    softmaxes = [part for part in graph.parts if part.op == "Softmax"]
    found = [_attention(graph, readers, writers, softmax) for softmax in softmaxes]
    groups, claimed = [], set[Part]()
    for members, part in filter(None, found):
        if claimed.isdisjoint(members):
            groups.append((members, part))
            claimed.update(members)
    graph.replace(groups)
    graph.parts = [piece for part in graph.parts for piece in _left_over(graph, part)]
    _fuse_steps(graph)


def _is_step(part: Part | None) -> bool:
    return part is not None and (part.op in OPERATIONS or part.op in (*REDUCTIONS, "Cast"))


def _left_over(graph: Graph, part: Part) -> list[Part]:
    if part.op == "MatMul":
        computed = [name for name in part.inputs if name not in graph.constants]
        graph.reasons[part.origins[0]] = "it has no matrix of weights, and is not part of attention"
        return [Part(FOREIGN, computed, part.outputs, {}, part.origins, False)]
    if part.op != "Softmax":
        return [part]
    (x,), (result,), along = part.inputs, part.outputs, {"axes": [part.settings["axis"]]}
    peak, shifted, weights, total = names = [f"hotlap softmax {part.origins[0]}.{at}" for at in range(4)]
    graph.dtypes |= dict.fromkeys(names, "float32")
    steps: list[tuple[str, list[str], dict[str, Any]]] = [("ReduceMax", [x], along), ("Sub", [x, peak], {})]
    steps += [("Exp", [shifted], {}), ("ReduceSum", [weights], along), ("Div", [weights, total], {})]
    pairs = zip(steps, (*names, result), strict=True)
    return [Part(op, inputs, [name], settings, part.origins, False) for (op, inputs, settings), name in pairs]


def _joined(graph: Graph, op: str, members: list[Part], steps: list[Part], first: str | None, **settings: Any) -> Part:
    """One node for the members, whose expression is `steps`. `first` is its input 0, which the node itself computes."""
    expression, places, inputs, rank = list[Step](), dict[str, int](), [first] if first else [], 0

    def place(name: str) -> int:
        nonlocal rank
        if name not in places:
            # One with axes could change which of them a reduction means.
            if (constant := graph.scalar(name)) is not None and not (constant.ndim and settings.get("axes")):
                value, rank = constant.item(), max(rank, constant.ndim)
                expression.append(Step("constant", graph.dtypes[name], (), str(+value)))
            else:
                inputs.extend([name] * (name not in inputs))
                expression.append(Step("input", graph.dtypes[name], (), str(inputs.index(name))))
            places[name] = len(expression) - 1
        return places[name]

    if first:
        place(first)
    for step in steps:
        expression.append(Step(step.op, graph.dtypes[step.outputs[0]], tuple(map(place, step.inputs))))
        places[step.outputs[0]] = len(expression) - 1
    origins = sorted({origin for member in members for origin in member.origins})
    settings |= {"steps": expression, "rank": rank}
    return Part(op, inputs[bool(first) :], members[-1].outputs, settings, origins, members[-1].is_known)


def _fuse_steps(graph: Graph) -> None:
    readers, order = graph.readers(), {part: at for at, part in enumerate(graph.parts)}
    runs, claimed = list[list[Part]](), set[Part]()
    for seed in graph.parts:
        if seed not in claimed and (_is_step(seed) or seed.op in _PRODUCTS):
            runs.append([seed] if seed.is_known else _grown(graph, seed, readers, order, claimed))
            claimed.update(runs[-1])
    groups = []
    for members in _with_tributaries(graph, runs, readers, order):
        if (seed := members[0]).op in _PRODUCTS:
            part = _joined(graph, seed.op, members, members[1:], seed.outputs[0], **seed.settings)
            part.inputs = seed.inputs + part.inputs
        else:
            axes: list[int] = next((member.settings["axes"] for member in members if member.op in REDUCTIONS), [])
            part = _joined(graph, "Map", members, members, None, axes=axes, is_known=seed.is_known)
        groups.append((members, part))
    graph.replace(groups)


def _with_tributaries(
    graph: Graph, runs: list[list[Part]], readers: dict[str, list[Part | None]], order: dict[Part, int]
) -> list[list[Part]]:
    """A run that only one other reads joins it. With a reduction, only if both are about one tensor, as in a norm."""
    run_of: dict[Part | None, list[Part]] = {part: run for run in runs for part in run}

    def given(run: list[Part]) -> set[str]:
        made = {part.outputs[0] for part in run}
        return {name for part in run for name in part.inputs if name not in made and name not in graph.constants}

    about = {  # for each statistic, such as a mean, the tensor that it is of
        run[-1].outputs[0]: given(run).pop() for run in runs if len(given(run)) == 1 and run[-1].op in REDUCTIONS
    }
    for run in sorted(runs, key=lambda run: -order[run[-1]]):
        first, *others = [run_of.get(reader) for reader in readers[run[-1].outputs[0]]] or [None]
        if not first or any(other is not first for other in others):
            continue
        both = sorted(run + first, key=order.__getitem__)
        if len(both) > _MOST_STEPS or any(part.is_known or part.op in _PRODUCTS for part in both):
            continue
        axes = {tuple(part.settings["axes"]) for part in both if part.op in REDUCTIONS}
        if not axes or (len(axes) == 1 and len({about.get(name, name) for name in given(both)}) == 1):
            run_of |= dict.fromkeys(run, first)
            first[:], run[:] = both, []
    return [run for run in runs if run]


def _grown(
    graph: Graph, seed: Part, readers: dict[str, list[Part | None]], order: dict[Part, int], claimed: set[Part]
) -> list[Part]:
    """The longest run of steps from the seed of which only the last one's result is read elsewhere."""
    members, longest, waiting, axes = [seed], 1, list[tuple[int, Part]](), seed.settings.get("axes")
    seen = {*seed.inputs, *seed.outputs}
    while len(members) < _MOST_STEPS:
        for reader in readers[members[-1].outputs[0]]:
            if reader and (order[reader], reader) not in waiting:
                heapq.heappush(waiting, (order[reader], reader))
        if not waiting or not _is_step(part := heapq.heappop(waiting)[1]) or part in claimed:
            break
        # The weights of a pooling stay with its sum, where they show which rows are needed.
        is_weighing = part.op == "Mul" and [each and each.op for each in readers[part.outputs[0]]] == ["ReduceSum"]
        brings_more = any(name not in seen and name not in graph.constants for name in part.inputs)
        if brings_more and (axes or (is_weighing and seed.op in _PRODUCTS)):
            break
        if part.op in REDUCTIONS:
            if seed.op in _PRODUCTS or axes not in (None, part.settings["axes"]):
                break
            axes = part.settings["axes"]
        members.append(part)
        seen.update(part.inputs, part.outputs)
        if all(reader in members for member in members[:-1] for reader in readers[member.outputs[0]]):
            longest = len(members)
    return members[:longest]


def _attention(
    graph: Graph, readers: dict[str, list[Part | None]], writers: dict[str, Part], softmax: Part
) -> tuple[list[Part], Part] | None:
    def to_the_product(name: str, depth: int = 0) -> list[Part] | None:
        """The product and the steps from it to this value."""
        part = writers.get(name)
        if not part or len(readers[name]) > 1 or depth > 8 or part.is_known:
            return None
        if part.op == "MatMul":
            return [part]
        ways = (to_the_product(source, depth + 1) for source in part.inputs) if part.op in _ON_SCORES else ()
        return next(([*way, part] for way in ways if way), None)

    weights, after = softmax.outputs[0], [softmax]
    if (
        len(guard := readers[weights]) == 2
        and guard[0]
        and guard[1]
        and (guard[0].op, guard[1].op) == ("IsNaN", "Where")
    ):
        flag, filling, kept = guard[1].inputs
        if (flag, kept) != (guard[0].outputs[0], weights) or graph.scalar(filling) != 0 or len(readers[flag]) > 1:
            return None
        weights, after = guard[1].outputs[0], [softmax, guard[0], guard[1]]
    second = readers[weights][0] if len(readers[weights]) == 1 else None
    chain, axis = to_the_product(softmax.inputs[0]), softmax.settings["axis"]
    if not chain or not second or second.op != "MatMul" or second.inputs[1] == weights or axis not in (-1, 3):
        return None
    shapes = [graph.shapes.get(name, (None, None)) for name in (*chain[0].inputs, second.inputs[1])]
    if min(map(len, shapes)) < 2 or max(shapes[0][-1] or 0, shapes[1][-2] or 0, shapes[2][-1] or 0) > WIDEST_HEAD:
        return None
    first, operands, scalings, steps = chain[0], [], [], []
    scores = first.outputs[0]
    for name in first.inputs:  # a factor on the queries or keys is as well applied to the scores
        part = writers.get(name)
        if part and part.op in ("Mul", "Div") and not part.is_known and readers[name] == [first]:
            for at in (1, 0) if part.op == "Mul" else (1,):
                if graph.holds_one_number(factor := part.inputs[at]):
                    scalings.append(part)
                    steps.append(Part(part.op, [scores, factor], part.outputs, {}, [], False))
                    scores, name = part.outputs[0], part.inputs[1 - at]
                    break
        operands.append(name)
    for part in chain[1:]:
        inputs = [scores if name == first.outputs[0] else name for name in part.inputs]
        steps.append(Part(part.op, inputs, part.outputs, {}, [], False))
    for step in steps:
        if step.op == "Div" and (divisor := graph.scalar(step.inputs[1])) is not None and 1e-6 < abs(divisor) < 1e6:
            step.op, step.inputs[1] = "Mul", graph.add_constant(1 / divisor)
    members = [*scalings, *chain, *after, second]
    part = _joined(graph, "Attention", members, steps, first.outputs[0], zeroes_nan=len(after) > 1, axis=axis)
    part.inputs = [*operands, second.inputs[1], *part.inputs]
    return members, part
