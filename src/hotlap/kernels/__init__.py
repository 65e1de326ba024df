"""Pick the best kernel configuration without timing them all."""

import lazy_loader

# The names in __init__.pyi, imported on first use: each needs a different one of pandas, torch and Triton.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
