"""Writing the instructions for each family of kernels. `csrc` has a header of the same name."""
