"""Array types and settings that every other package uses."""
