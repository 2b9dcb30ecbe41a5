"""Readers of the reference implementations' MATLAB models."""
