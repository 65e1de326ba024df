"""Giving each layer of an exported graph, with the steps that follow it, the fastest kernel for its exact shapes.

Inductor leaves products to cuDNN and cuBLAS, and runs the bias, the shortcut and the activation as a second pass over
the result. `sites` finds such groups, `layers` knows other ways to compute them, and `contest` times those.
"""
