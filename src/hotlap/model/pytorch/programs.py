"""An exported program as a module's stand-in, for a plan that is loaded without the module's source."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from hotlap.errors import CheckError
from hotlap.model.pytorch.eager import CPU
from hotlap.model.pytorch.interface import Interface, Tensors
from hotlap.model.pytorch.isolation import hushed, tf32
from hotlap.model.pytorch.loading import load_program
from hotlap.model.pytorch.profile import ModuleProfile
from hotlap.model.pytorch.tensors import to_array
from hotlap.model.pytorch.trees import Mismatch
from hotlap.system import trust
from hotlap.system.files import file_digest

if TYPE_CHECKING:
    from hotlap.model.pytorch.conversion import Judge


def write_program(profile: ModuleProfile, path: Path, judge: "Judge") -> None:
    """Write the module as a program and check it as it reads back, or raise."""
    from hotlap.model.pytorch.conversion import trace_example
    from hotlap.model.pytorch.exporters import capture_program

    device = profile.portable.device
    program = capture_program(profile.flat(), profile.interface.place(trace_example(profile), device))
    program.example_inputs = None  # they are the user's samples, and would be stored as a pickle
    for part in program.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # the user's paths and source lines
    with hushed():
        torch.export.save(program, path)
    run = read_program(path, profile.interface, device)
    for case in (profile.samples[0], *profile.probes):
        with torch.no_grad(), tf32(False):
            outputs = run(*profile.interface.place(case.inputs, device))
        if fault := judge(profile, [[*map(to_array, case.outputs)]], [[*map(to_array, outputs)]])[1]:
            raise CheckError(fault)
    trust.record(file_digest(path))


def read_program(path: Path, interface: Interface, device: torch.device) -> Callable[..., Tensors]:
    from torch.export.passes import move_to_device_pass

    program = load_program(path)
    with hushed():
        if device != CPU:
            program = move_to_device_pass(program, device)
        # The program checks its conditions on sizes only if it has an example, whatever that holds.
        program.example_inputs = (tuple(torch.empty(0) for _ in interface.inputs), {})
        module = program.module()

    def run(*tensors: torch.Tensor) -> Tensors:
        try:
            return module(*tensors)
        except AssertionError as error:
            raise Mismatch(f"its sizes are outside what was exported ({error})") from error

    return run
