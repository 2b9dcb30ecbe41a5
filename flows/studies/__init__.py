"""Experiments that measure settings and write no detections."""
