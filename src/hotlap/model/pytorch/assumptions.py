"""What torch.export takes for granted about values. ONNX and ExecuTorch drop the assertions that it leaves."""

import contextlib
import re
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from hotlap.model.pytorch.conditions import ValueCondition, in_users_code, place_of


@contextlib.contextmanager
def nothing_assumed() -> Iterator[None]:
    """Raises ValueCondition if the module that is exported inside branches on a value, or asserts something of one."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode as Undecided

    places: list[str | None] = []
    undecided: list[BaseException] = []
    check_with, initialize = torch._check_with, Undecided.__init__

    def noted_check(kind: Any, condition: Any, *more: Any, **named: Any) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        # An operator's own check stays with the operator. That a number is not negative is the usual hint for a size.
        is_users = isinstance(condition, torch.SymBool) and in_users_code(next(f for f in files if f != torch.__file__))
        if is_users and _depends_on_values(condition) and not str(condition).endswith(" >= 0"):
            places.append(place_of(traceback.extract_stack()))
        check_with(kind, condition, *more, **named)

    def noted_error(error: BaseException, *arguments: Any) -> None:
        undecided.append(error)
        initialize(error, *arguments)

    try:
        with (
            mock.patch.object(torch, "_check_with", noted_check),
            mock.patch.object(Undecided, "__init__", noted_error),
        ):
            yield
    except Exception as error:
        for cause in causes(error):
            if isinstance(cause, ValueCondition):
                raise ValueCondition(*cause.args) from error
            if isinstance(cause, Undecided):
                raise ValueCondition(place_of(traceback.extract_tb(cause.__traceback__))) from error
        raise
    for each in undecided:
        frames = traceback.extract_tb(each.__traceback__)
        if frames and in_users_code(frames[0].filename):  # the module caught it, and went on as if it knew
            places.append(place_of(frames))
    if places:
        raise ValueCondition(places[0])


def refuse_assumptions(program: torch.export.ExportedProgram) -> None:
    """The ones that show in the graph."""
    for node in program.graph.nodes:
        name = getattr(node.target, "_opname", "")
        if name == "_assert_async" or (name in ("squeeze", "squeeze_") and _squeezes_by_values(node)):
            found = re.findall(r'File "(.+)", line (\d+)', node.meta.get("stack_trace") or "")
            raise ValueCondition(place_of([traceback.FrameSummary(file, int(line), "") for file, line in found]))


def _squeezes_by_values(node: torch.fx.Node) -> bool:
    """torch.export takes a size that depends on values for anything but 1."""
    shape = node.args[0].meta["val"].shape
    axes = node.args[1] if len(node.args) > 1 else range(len(shape))
    return any(_depends_on_values(shape[axis]) for axis in ([axes] if isinstance(axes, int) else axes) if shape)


def causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _depends_on_values(number: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

    return has_free_unbacked_symbols(number)
