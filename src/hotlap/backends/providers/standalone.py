"""A provider's settings for a program that calls the runtime itself, perhaps on another machine."""

from typing import cast

from hotlap.backends.providers import intel
from hotlap.backends.providers.configure import with_options
from hotlap.backends.providers.provider import Provider, Setup
from hotlap.backends.providers.table import OPENVINO, OPENVINO_NATIVE, provider_named
from hotlap.backends.recipe import Recipe
from hotlap.hardware.chips import Chip, Kind


def standalone_setup(recipe: Recipe) -> tuple[Provider, Setup]:
    """The recipe's options over hotlap's defaults, which keep float32 where the provider's own would not."""
    provider = provider_named(recipe.options["provider"])
    chip = Chip(cast(Kind, recipe.device.partition(":")[0]), "", "")
    setup = with_options(provider, Setup(chip, is_plugin=False), recipe.options["options"])
    if provider.graph_key in setup.options:
        # A replay reads the buffers that it recorded, whatever a plain call is given.
        setup.options[provider.graph_key] = provider.booleans[1]
    if provider in (OPENVINO, OPENVINO_NATIVE):
        intel.adjust(setup)
    return provider, setup
