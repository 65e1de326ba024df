"""DirectML: choosing an adapter when detection could not."""

from hotlap.backends.providers.provider import Setup


def adjust(setup: Setup) -> None:
    if "device_id" not in setup.options:
        # Adapter 0 is the one that drives the display, which is often the slower.
        setup.options.setdefault("performance_preference", "high_performance")
        setup.options.setdefault("device_filter", "gpu")
