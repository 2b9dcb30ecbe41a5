"""The steps of training a detector."""
