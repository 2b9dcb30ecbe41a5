"""Slow reference implementations of the descriptors."""

import numpy as np
from scipy import ndimage, signal

from fastpyr.core.descriptors.hmax import ANGLES, POOL_SIZES, SIZES, make_gabor_filter


def compute_reference_crop(gray, box, scale, size):
    """Apply one triangle filter to the full image, with its border repeated."""
    step = max(box[2:]) * scale / size
    radius = max(step, 1)

    def make_filter_matrix(center, length):
        positions = center - 0.5 + (np.arange(size) - (size - 1) / 2) * step
        pixels = np.arange(np.floor(positions[0] - radius), positions[-1] + radius + 1).astype(int)
        weights = np.maximum(0, 1 - abs(pixels - positions[:, None]) / radius)
        return weights / weights.sum(1, keepdims=True) @ np.eye(length)[pixels.clip(0, length - 1)]

    vertical = make_filter_matrix(box[1] + box[3] / 2, gray.shape[0])
    return vertical @ gray @ make_filter_matrix(box[0] + box[2] / 2, gray.shape[1]).T


def compute_reference_octave_crop(gray, box, scale, size):
    """Halve the padded image until a sample step is under two pixels, then crop it."""
    box, taps = np.array(box), np.array([-5, -7, 35, 105, 105, 35, -7, -5]) / 256
    while max(box[2:]) * scale / size >= 2:
        padded = np.pad(gray, (7, 23), "edge")
        gray = signal.convolve2d(padded, np.outer(taps, taps), "valid")[::2, ::2]
        gray, box = np.floor(gray.clip(0, 255) + 0.5), box / 2 + (2, 2, 0, 0)
    return compute_reference_crop(gray, box, scale, size)


def compute_reference_hog(window, cell=8, norm="l2-hys"):
    padded = np.pad(window.astype(float), 1, "edge")
    dx, dy = padded[1:-1, 2:] - padded[1:-1, :-2], padded[2:, 1:-1] - padded[:-2, 1:-1]
    angle_offsets = np.degrees(np.arctan2(dy, dx))[..., None] - np.arange(10, 180, 20)
    votes = np.hypot(dx, dy)[..., None] * np.maximum(
        0, 1 - abs((angle_offsets + 90) % 180 - 90) / 20
    )
    y, x = np.indices((2 * cell, 2 * cell)) + 0.5
    gaussian = np.exp(-((y - cell) ** 2 + (x - cell) ** 2) / (2 * cell**2))
    blocks = []
    for row, column in np.ndindex(window.shape[0] // cell - 1, window.shape[1] // cell - 1):
        inside = votes[row * cell : (row + 2) * cell, column * cell : (column + 2) * cell]
        block = []
        for vertical, horizontal in np.ndindex(2, 2):
            weight = np.maximum(0, 1 - abs(y / cell - vertical - 0.5))
            weight *= np.maximum(0, 1 - abs(x / cell - horizontal - 0.5))
            block.extend(np.einsum("yx,yxb->b", weight * gaussian, inside))
        block = np.array(block)
        if norm == "l1":
            blocks.append(block / (block.sum() + 1))
        else:
            block = np.minimum(block / np.sqrt(block @ block + 1), 0.2)
            blocks.append(block / np.sqrt(block @ block + 1e-6))
    return np.concatenate(blocks)


def compute_reference_s1(window):
    layer = np.empty((len(SIZES), len(ANGLES), *window.shape))
    for size_index, size in enumerate(SIZES):
        padded = np.pad(window.astype(float), size // 2, "edge")
        energy = ndimage.uniform_filter(window.astype(float) ** 2, size, mode="nearest") * size**2
        for angle_index, angle in enumerate(ANGLES):
            response = signal.correlate(padded, make_gabor_filter(size, angle), "valid")
            layer[size_index, angle_index] = abs(response) / np.sqrt(np.maximum(energy, 1))
    return layer


def compute_reference_c1(window):
    layer, values = compute_reference_s1(window), []
    for band, pool in enumerate(POOL_SIZES):
        tops, lefts = (
            range(side % (pool // 2) // 2, side - pool + 1, pool // 2) for side in window.shape
        )
        for pair in layer[2 * band : 2 * band + 2].swapaxes(0, 1):
            values += [pair[:, y : y + pool, x : x + pool].max() for y in tops for x in lefts]
    return np.array(values)
