"""The `Detector` interface, its registry and its implementations."""
