"""Matplotlib helpers that evaluation, reports and studies share."""
