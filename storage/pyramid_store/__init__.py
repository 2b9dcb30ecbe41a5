"""Feature pyramids in Zarr."""
