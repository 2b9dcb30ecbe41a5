"""Pyramids and pyramid stores as xarray objects."""
