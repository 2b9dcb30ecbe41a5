"""Bytes to arrays and back: images, labels, pyramid stores, results and models."""
