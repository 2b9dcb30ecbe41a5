"""Dask clients, and the execution of shards of work on them."""
