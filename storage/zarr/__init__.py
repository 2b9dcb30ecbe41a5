"""Zarr v3 metadata and chunks."""
