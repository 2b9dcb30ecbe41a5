"""Window descriptors at one or several fields of view."""
