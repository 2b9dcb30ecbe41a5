"""Training algorithms and their configurations, with no I/O."""
