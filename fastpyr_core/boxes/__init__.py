"""Bounding boxes: geometry, annotations, detections and non-maximum suppression."""
