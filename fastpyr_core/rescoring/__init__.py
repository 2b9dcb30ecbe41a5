"""Second stages, which score a detector's candidate boxes again from the pixels."""
