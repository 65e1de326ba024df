"""A plan that native runs whole, as a library for C."""
