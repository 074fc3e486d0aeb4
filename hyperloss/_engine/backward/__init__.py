"""The ways in which backward gets its activations, other than autograd keeping them all."""
