"""Everything that differs between the CPU, CUDA and other devices."""
