"""How the engine's results join autograd's graph, and derivatives that torch lacks."""
