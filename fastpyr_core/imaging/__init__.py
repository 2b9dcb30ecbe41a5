"""RGB images, and the resampling and smoothing of images and channel planes."""
