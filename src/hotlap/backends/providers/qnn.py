"""QNN: pointing it at the backend library that its plugin bundles."""

import importlib

from hotlap.backends.providers.provider import Setup


def adjust(setup: Setup) -> None:
    # It takes backend_type or backend_path, never both.
    backend = setup.options.pop("backend_type")
    if "backend_path" in setup.options:
        return
    if setup.is_plugin:
        setup.options["backend_path"] = getattr(importlib.import_module("onnxruntime_qnn"), f"get_qnn_{backend}_path")()
    else:
        setup.options["backend_type"] = backend
