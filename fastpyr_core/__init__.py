"""Arrays in, arrays out: channels, pyramids, detectors, learners, boxes and metrics."""
