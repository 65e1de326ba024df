"""Print pip constraints that hold each dependency at the lowest version that pyproject.toml allows.

Arguments are extras whose dependencies count too.
"""

import sys
import tomllib
from pathlib import Path

from packaging.requirements import Requirement

project = tomllib.loads((Path(__file__).parent.parent / "pyproject.toml").read_text(encoding="utf-8"))["project"]
of_extras = [line for extra in sys.argv[1:] for line in project["optional-dependencies"][extra]]
for requirement in map(Requirement, project["dependencies"] + of_extras):
    if requirement.name != project["name"] and (requirement.marker is None or requirement.marker.evaluate()):
        floors = [each.version for each in requirement.specifier if each.operator in (">=", "==")]
        if len(floors) != 1:
            sys.exit(f"pyproject.toml must give {requirement.name} one lowest version.")
        print(f"{requirement.name}=={floors[0]}")
