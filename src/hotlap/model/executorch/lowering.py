"""Lowering a module to a program. Nothing here is trusted until its outputs have been checked."""

import importlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from hotlap.errors import CheckError, DeviceError, HotlapError, InputError, brief, import_extra
from hotlap.model.executorch.program import NAMES_METHOD, NAMES_VERSION
from hotlap.model.executorch.strictness import act_as_eager
from hotlap.model.pytorch.assumptions import refuse_assumptions
from hotlap.model.pytorch.conditions import ValueCondition
from hotlap.model.pytorch.exporters import capture_program, capturing, explain
from hotlap.model.pytorch.indices import strict
from hotlap.model.pytorch.interface import Tensors
from hotlap.model.pytorch.profile import CPU, ModuleProfile

BACKENDS = ("portable", "xnnpack", "enn")
CHIPSETS = {"E9955": "Exynos 2500", "E9965": "Exynos 2600"}


@dataclass(frozen=True)
class Lowering:
    backend: str
    int8: bool = False
    chipset: str | None = None

    @classmethod
    def of(cls, backend: str | None, chipset: str | None) -> "Lowering":
        """From the public keywords."""
        backend = backend.lower() if backend else "enn" if chipset else "xnnpack"
        if backend not in BACKENDS:
            raise InputError(f"The backend must be one of {', '.join(BACKENDS)}, not {backend!r}.")
        if chipset and backend != "enn":
            raise InputError(f"A chipset is for Samsung's enn backend, not for {backend}.")
        if chipset and chipset.upper() not in CHIPSETS:
            raise InputError(f"The chipset must be {_chipsets()}, not {chipset!r}.")
        return cls(backend, chipset=chipset and chipset.upper())

    @property
    def name(self) -> str:
        return f"executorch {self.backend} {'int8' if self.int8 else 'fp16' if self.backend == 'enn' else 'fp32'}"

    @property
    def device(self) -> str:
        return "npu" if self.backend == "enn" else "cpu"

    @property
    def lossy(self) -> bool:
        return self.int8 or self.backend == "enn"

    def require(self) -> None:
        """Raise if this lowering cannot be made here."""
        with capturing():
            import_extra("executorch", "executorch")
            if self.backend != "enn":
                return
            try:
                # The wheel has the backend's Python files, and not this native part.
                importlib.import_module("executorch.backends.samsung.python.PyEnnWrapperAdaptor")
            except ImportError as error:
                raise DeviceError(
                    "The enn backend needs ExecuTorch built from source with Samsung's Exynos AI LiteCore SDK, which "
                    "the wheel lacks. Set EXYNOS_AI_LITECORE_ROOT, build with backends/samsung/build.sh and put the "
                    f"SDK's lib/x86_64-linux on LD_LIBRARY_PATH, or use the xnnpack backend. ({brief(error, 120)})"
                ) from error
        if not self.chipset:
            raise InputError(f"The enn backend needs --chipset: {_chipsets()}.")


@dataclass(frozen=True)
class Delegation:
    """Operators that a backend does not take stay on the portable kernels, which are far slower, with no error."""

    backend: str
    delegated: int
    operators: int
    subgraphs: int
    left: dict[str, int]
    """The operators on portable kernels, commonest first."""

    def __str__(self) -> str:
        if self.backend == "portable":
            return f"Nothing is delegated: all {self.operators} operators run on the portable kernels."
        left = ", ".join(f"{count} {name}" for name, count in list(self.left.items())[:6])
        return (
            f"Delegated to {self.backend}: {self.delegated} of {self.operators} operators, in {self.subgraphs} "
            f"subgraph(s).{f' On portable kernels: {left}.' if left else ''}"
        )


def _chipsets() -> str:
    return " or ".join(f"{code} ({name})" for code, name in CHIPSETS.items())


def lower(
    profile: ModuleProfile, lowering: Lowering, path: Path, calibration: Sequence[Tensors] = (), alone: bool = False
) -> Delegation:
    """Write the program for a profile whose axes are all fixed, or raise CheckError.

    `alone` says that no plan will check its inputs.
    """
    if profile.obstacle:
        raise CheckError(f"The module cannot be exported: {profile.obstacle}.")
    if profile.portable.device != CPU:
        raise CheckError("The module does not run on the CPU, where ExecuTorch needs it.")
    lowering.require()
    interface = profile.interface
    names = {"version": NAMES_VERSION, "inputs": [p.name for p in interface.inputs], "outputs": interface.output_names}
    # Copies, because torch.export takes one tensor given twice for one input.
    example = tuple(tensor.clone() for tensor in profile.samples[0].inputs)
    try:
        with capturing():
            exported = capture_program(strict(profile.flat()), example, dynamic=False)
            refuse_assumptions(exported)
            if act_as_eager(exported, profile.finite_inputs, refuse=alone):  # the new nodes have no shapes yet
                exported = torch.export.export(exported.module(), example)
            exported, settings = _FOR_BACKEND[lowering.backend](exported, example, lowering, calibration)
            edge = import_extra("executorch.exir", "executorch").to_edge_transform_and_lower(
                exported, constant_methods={NAMES_METHOD: json.dumps(names)}, **settings
            )
            delegation = _delegation(lowering.backend, edge.exported_program().graph_module)
            program = edge.to_executorch()
    except ValueCondition as condition:
        raise CheckError(f"The module cannot be exported: {condition}.") from condition
    except (HotlapError, OSError):
        raise
    except Exception as error:
        raise CheckError(f"ExecuTorch cannot lower the module for {lowering.backend}: {explain(error)}.") from error
    with path.open("wb") as file:
        program.write_to_file(file)
    return delegation


def _portable(exported: Any, example: Tensors, lowering: Lowering, calibration: Sequence[Tensors]) -> Any:
    return exported, {}


def _xnnpack(exported: Any, example: Tensors, lowering: Lowering, calibration: Sequence[Tensors]) -> Any:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

    if lowering.int8:
        from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as quantizing
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

        config = quantizing.get_symmetric_quantization_config(is_per_channel=True)
        observed = prepare_pt2e(exported.module(), quantizing.XNNPACKQuantizer().set_global(config))
        for inputs in calibration:
            observed(*inputs)
        exported = torch.export.export(convert_pt2e(observed), example)
    return exported, {"partitioner": [XnnpackPartitioner()]}


def _enn(exported: Any, example: Tensors, lowering: Lowering, calibration: Sequence[Tensors]) -> Any:
    """The steps of Samsung's own shortcut, which has no way to pass on the method that holds the names."""
    from executorch.backends.samsung.partition.enn_partitioner import EnnPartitioner
    from executorch.backends.samsung.serialization.compile_options import gen_samsung_backend_compile_spec
    from executorch.backends.samsung.utils import export_utils as samsung

    if lowering.int8:
        quantized = samsung.quantize_module(exported.module(), example, calibration, samsung.Precision.A8W8)
        exported = torch.export.export(quantized, example)
    return exported, {
        "transform_passes": samsung.get_enn_pass_list(),
        "partitioner": [EnnPartitioner([gen_samsung_backend_compile_spec(lowering.chipset)])],
        "compile_config": samsung.get_edge_compile_config(),
    }


_FOR_BACKEND = {"portable": _portable, "xnnpack": _xnnpack, "enn": _enn}


def _delegation(backend: str, graph: Any) -> Delegation:
    from executorch.devtools.backend_debug import get_delegation_info

    info = get_delegation_info(graph)
    counts = [each for name, each in info.delegation_by_operator.items() if name != "getitem"]  # no work is done in it
    counts.sort(key=lambda each: -each.non_delegated)
    left = {
        each.op_type.removeprefix("aten_").removesuffix("_default"): each.non_delegated
        for each in counts
        if each.non_delegated
    }
    delegated = sum(each.delegated for each in counts)
    return Delegation(backend, delegated, delegated + sum(left.values()), info.num_delegated_subgraphs, left)
