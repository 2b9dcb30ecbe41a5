"""The commands, as Python functions that combine the core, storage and cluster layers."""
