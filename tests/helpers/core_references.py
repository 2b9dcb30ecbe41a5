"""Slow reference implementations of the ACF kernels, in float64."""

import numpy as np
from scipy import ndimage


def generate_texture(height, width, seed=0):
    """Return noise at two scales, so that gradients have all magnitudes and orientations."""
    noise = np.random.default_rng(seed).normal(size=(2, height, width, 3))
    smooth = ndimage.gaussian_filter(noise[0], (2, 2, 0.5))
    return (128 + 400 * smooth + 6 * noise[1]).clip(0, 255).astype(np.uint8)


def convert_to_luv(rgb):
    to_xyz = [
        [0.430574, 0.341550, 0.178325],
        [0.222015, 0.706655, 0.071330],
        [0.020183, 0.129553, 0.939180],
    ]
    x, y, z = np.einsum("ij,yxj->iyx", to_xyz, rgb)
    luminance = np.floor(1024 * y) / 1024
    lightness = np.where(
        luminance > (6 / 29) ** 3, 116 * np.cbrt(luminance) - 16, (29 / 3) ** 3 * luminance
    )
    total = x + 15 * y + 3 * z + 1e-35
    u = 13 * lightness * (4 * x / total - 0.197833)
    v = 13 * lightness * (9 * y / total - 0.468331)
    return np.array([lightness, u + 88, v + 134]) / 270


def blur_planes(planes, weights):
    weights = np.divide(weights, np.sum(weights))
    return ndimage.convolve1d(ndimage.convolve1d(planes, weights, -1), weights, -2)


def compute_votes(planes, bins, normalized=False):
    dy, dx = np.gradient(planes, axis=(1, 2))
    max_plane = (dx**2 + dy**2).argmax(axis=0)[None]
    dx, dy = np.take_along_axis(dx, max_plane, 0), np.take_along_axis(dy, max_plane, 0)
    magnitude = np.hypot(dx, dy)
    angle = np.arctan2(dy, dx) % np.pi * bins / np.pi
    if normalized:
        magnitude = magnitude / (blur_planes(magnitude, 6 - abs(np.arange(-5, 6))) + 0.005)
    distance = abs(angle - np.arange(bins)[:, None, None])
    return magnitude * np.maximum(0, 1 - np.minimum(distance, bins - distance))


def build_resampling_matrix(input_count, output_count):
    inputs = np.arange(input_count)
    if output_count >= input_count:
        centers = (np.arange(output_count) + 0.5) * input_count / output_count - 0.5
        return np.maximum(0, 1 - abs(centers.clip(0, input_count - 1)[:, None] - inputs))
    edges = np.arange(output_count + 1)[:, None] * input_count / output_count
    overlap = np.minimum(edges[1:], inputs + 1) - np.maximum(edges[:-1], inputs)
    return np.where(overlap > 0.001, overlap, 0) * output_count / input_count


def resample_planes(planes, shape):
    vertical, horizontal = map(build_resampling_matrix, planes.shape[1:], shape, strict=True)
    return vertical @ planes @ horizontal.T


def build_soft_pooling_matrix(length, cell):
    distance = (np.arange(length) + 0.5) / cell - 0.5 - np.arange(length // cell)[:, None]
    matrix = np.maximum(0, 1 - abs(distance)) / cell
    matrix[0] *= 8 / 7
    matrix[-1] *= 8 / 7
    return matrix


def compute_acf_cells(planes, cell, channels):
    smoothed = blur_planes(planes, [1, 2, 1]) if channels.smoothing else planes
    bins = compute_votes(smoothed, 6, normalized=True)
    shape = [side // cell for side in planes.shape[1:]]
    cells = resample_planes(np.concatenate([smoothed, bins.sum(axis=0)[None], bins]), shape)
    if channels.soft:
        vertical, horizontal = (build_soft_pooling_matrix(side, cell) for side in planes.shape[1:])
        cells[4:] = vertical @ bins @ horizontal.T
    return cells


def compute_planes(rgb, schedule, index):
    size = height, width = rgb.shape[:2]
    if (parent := schedule.get_parent_index(index)) is not None:
        planes = compute_planes(rgb, schedule, parent)
    elif schedule.halves_rgb and index >= schedule.per_octave:
        rows = np.ceil(rgb[: height - 1 : 2] / 2 + rgb[1::2] / 2)
        planes = convert_to_luv(np.ceil((rows[:, : width - 1 : 2] + rows[:, 1::2]) / 2) / 255)
    else:
        planes = convert_to_luv(rgb / 255)
    return resample_planes(planes, schedule.get_level(size, index).image_size)


def compute_level(rgb, spec, index):
    """Return a level in bytes, before rounding."""
    size = rgb.shape[:2]
    schedule = spec.schedule
    channels = spec.channels
    level = schedule.get_level(size, index)
    source = schedule.get_level(size, level.source_index)
    cells = compute_acf_cells(compute_planes(rgb, schedule, source.index), source.cell, channels)
    gains = (level.scale / source.scale) ** -np.repeat(spec.lambdas, [3, 1, 6])
    values = blur_planes(resample_planes(cells, level.shape) * gains[:, None, None], [1, 2, 1])
    return ((values - channels.lows[:, None, None]) / channels.steps[:, None, None]).clip(0, 255)


def pad_level(values, pad):
    widths = [(0, 0), (pad[0], pad[0]), (pad[1], pad[1])]
    return np.concatenate([np.pad(values[:3], widths, "edge"), np.pad(values[3:], widths)])


def evaluate_trees(trees, inputs):
    """Return each tree's leaf value for each row of `inputs`."""
    out = np.empty((len(inputs), len(trees)))
    for tree in range(len(trees)):
        node = np.zeros(len(inputs), int)
        for _ in range(trees.depth):
            value = inputs[np.arange(len(inputs)), trees.features[tree, node]]
            node = np.where(value > trees.thresholds[tree, node], 2 * node + 2, 2 * node + 1)
        out[:, tree] = trees.leaf_values[tree, node - (2**trees.depth - 1)]
    return out


def compute_features(model, cells):
    if model.kind == "acf":
        return cells.reshape(len(cells), -1)
    return np.column_stack(
        [
            cells[:, channel, top:bottom, left:right].mean(axis=(1, 2)).astype(np.uint8)
            for channel, top, left, bottom, right in model.rectangles
        ]
    )


def scan_pyramid(model, pyramid):
    """Return the score of each (level, y, x) that passes every rejection threshold."""
    scores = {}
    window = model.window
    for level in pyramid.levels:
        values = pad_level(pyramid.values(level.index), window.pad)
        rows, columns = np.subtract(values.shape[1:], window.shape) + 1
        positions = [
            (y, x) for y in range(0, rows, window.step) for x in range(0, columns, window.step)
        ]
        if positions:
            cells = [
                values[:, y : y + window.shape[0], x : x + window.shape[1]] for y, x in positions
            ]
            features = compute_features(model, np.array(cells))
            sums = evaluate_trees(model.trees, features).cumsum(axis=1)
            for row in np.flatnonzero((sums > model.trees.rejection_thresholds).all(axis=1)):
                scores[level.index, *positions[row]] = sums[row, -1]
    return scores


def apply_nms(boxes, threshold, compute_denominator):
    retained_rows = []
    for row, (x, y, width, height) in enumerate(boxes):
        xs, ys, widths, heights = boxes[retained_rows].T
        horizontal = np.minimum(x + width, xs + widths) - np.maximum(x, xs)
        vertical = np.minimum(y + height, ys + heights) - np.maximum(y, ys)
        intersections = horizontal.clip(0) * vertical.clip(0)
        denominators = compute_denominator(width * height, widths * heights, intersections)
        if not (intersections > threshold * denominators).any():
            retained_rows.append(row)
    return retained_rows
