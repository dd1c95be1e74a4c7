"""The Python face of the C++ kernels. It knows no model."""
