"""Fitting the weights of a pruned module to the activations of the dense one, layer by layer."""
