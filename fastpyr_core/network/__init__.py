"""Small convolutional networks in 8-bit integers."""
