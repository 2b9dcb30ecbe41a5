"""Kernel compilation, SIMD vector primitives and scratch buffers."""
