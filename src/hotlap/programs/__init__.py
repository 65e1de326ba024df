"""A whole program: the models inside it, their calls, and tuned ones in their place."""
