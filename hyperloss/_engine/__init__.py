"""The engine: one function of one module, evaluated at K parameter sets."""
