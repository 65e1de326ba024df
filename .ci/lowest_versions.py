"""Print pip constraints that hold each dependency at the lowest version that pyproject.toml allows.

Arguments are extras whose dependencies count too.
"""

import sys
import tomllib
from collections.abc import Iterator
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def pins(lines: list[str]) -> Iterator[str]:
    for requirement in map(Requirement, lines):
        if requirement.name == PROJECT["name"]:
            for extra in requirement.extras:
                yield from pins(PROJECT["optional-dependencies"][extra])
        elif requirement.marker is None or requirement.marker.evaluate():
            floors = [each.version for each in requirement.specifier if each.operator in (">=", "==")]
            if len(floors) != 1:
                sys.exit(f"pyproject.toml must give {requirement.name} one lowest version.")
            yield f"{requirement.name}=={floors[0]}"


print(*sorted(set(pins([*PROJECT["dependencies"], f"{PROJECT['name']}[{','.join(sys.argv[1:])}]"]))), sep="\n")
