"""Channel types: the features that a pyramid computes from an image."""
