"""Detections and models in other tools' formats."""
