"""The fast engine: LIBERO's own physics model, under a compiled copy of its controller."""
