"""The feature pyramid, for every channel type."""
