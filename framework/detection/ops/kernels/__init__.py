"""The operators' Triton kernels, and their checks. Nothing here is imported until a GPU needs it."""
