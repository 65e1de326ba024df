"""From a kernel's Python description to a target's instructions."""
