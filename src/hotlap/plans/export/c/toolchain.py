"""The instruction set to export for, and the C compiler that links for it."""

import os
import platform
import shlex
from dataclasses import dataclass
from pathlib import Path

from hotlap.errors import DeviceError, InputError
from hotlap.native.codegen.targets import INSTRUCTION_SETS, InstructionSet, available
from hotlap.system.tools import run_tool

_SPELLINGS = {"amd64": "x86_64", "arm64": "aarch64"}
_SECONDS = 300


def _architecture(name: str) -> str:
    return _SPELLINGS.get(name := name.lower().partition("-")[0], name)


def instruction_set(cpu: str | None) -> InstructionSet:
    """This machine's best unless one is named. Every 64-bit Arm CPU has neon."""
    if cpu is None:
        return available()[0]
    if (name := "neon" if _architecture(cpu) == "aarch64" else cpu.lower()) not in INSTRUCTION_SETS:
        raise InputError(f"--cpu takes {', '.join(INSTRUCTION_SETS)} or arm64, not {cpu!r}.")
    return INSTRUCTION_SETS[name]


@dataclass(frozen=True)
class Compiler:
    command: list[str]
    triple: str
    """The system that it compiles for."""

    def __str__(self) -> str:
        return shlex.join(self.command)

    def library_name(self, name: str) -> str:
        return f"lib{name}.{'dylib' if 'apple' in self.triple else 'so'}"

    def link(self, source: Path, kernels: Path, library: Path) -> None:
        named = f"-install_name,@rpath/{library.name}" if "apple" in self.triple else f"-soname,{library.name}"
        flags = ["-std=gnu11", "-O3", "-fno-fast-math", "-fPIC", "-fvisibility=hidden", "-shared", "-pthread"]
        files = [str(source), str(kernels), "-o", str(library), "-lm"]
        if not (done := run_tool([*self.command, *flags, f"-Wl,{named}", *files], _SECONDS)).ok:
            raise DeviceError(f"{self} could not link the library: {done.output.strip()[-1000:]}")


def find_compiler(target: InstructionSet) -> Compiler:
    """The one that CC names, or else the first of the usual ones that compiles for the target's architecture."""
    wanted = ["x86_64"] if target.is_x86 else ["aarch64"] if target.features else ["x86_64", "aarch64"]
    is_here = not target.features or _architecture(platform.machine()) in wanted
    try:
        named = shlex.split(os.environ.get("CC", ""))
    except ValueError as error:
        raise InputError(f"CC is not a command: {error}.") from error
    usual = ["cc", "gcc", "clang"] if is_here else [f"{wanted[0]}-linux-gnu-gcc"]
    faults = []
    for command in [named] if named else [[each] for each in usual]:
        done = run_tool([*command, "-dumpmachine"], _SECONDS)
        triple = (done.output.split() or ["nothing"])[-1]
        if done.ok and _architecture(triple) in wanted and not any(x in triple for x in ("windows", "mingw", "cygwin")):
            return Compiler(command, triple)
        faults.append(f"{shlex.join(command)} {f'compiles for {triple}' if done.ok else done.output.strip()[:100]}")
    package = "gcc" if is_here else f"gcc-{wanted[0].replace('_', '-')}-linux-gnu"
    raise DeviceError(
        f"Linking the library needs a C compiler for Linux or macOS on {' or '.join(wanted)}, and {'; '.join(faults)}. "
        f"Install one (on Debian: apt install {package}), or name it in CC."
    )
