"""The package's C++: `build` compiles `dense.cpp`, and `product` calls its matrix product."""
