"""Model files, training checkpoints and power-law exponents."""
