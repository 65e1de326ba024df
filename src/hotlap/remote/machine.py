"""What makes one node of a cluster a different kind from another."""

from typing import Any

from hotlap.hardware.detect import detect
from hotlap.plans.plan import this_machine


def on_target() -> dict[str, Any]:
    return {**this_machine(), "accelerators": [chip.name for chip in detect() if chip.kind != "cpu"]}
