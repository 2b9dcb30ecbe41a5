"""Random part models, and slow reference implementations of HOG and of part scoring.

Run as a module, it prints a digest of the kernels' output on many image sizes.
"""

import hashlib
from itertools import product

import numpy as np
from scipy.signal import correlate

from fastpyr.core.detectors.dpm.components import Component
from fastpyr.core.detectors.dpm.detector import VOC_PYRAMID, DpmDetector
from fastpyr.core.pyramid.build import Pyramid
from fastpyr.core.training.dpm_svm import add_mirrored_components
from tests.helpers.core_references import generate_texture


def make_random_part_model(shapes=((4, 7), (8, 5)), part_count=3, seed=0, **options):
    rng = np.random.default_rng(seed)
    components = []
    for shape in shapes:
        anchors = rng.integers(0, np.maximum(2 * np.array(shape) - 5, 1), (part_count, 2))
        component = Component(
            rng.normal(0, 0.01, (32, *shape)),
            rng.normal(0, 0.01, (part_count, 32, 6, 6)),
            anchors,
            rng.uniform(0.001, 0.01, (part_count, 2)),
            rng.normal(0, 0.003, (part_count, 2)),
            rng.normal(0, 0.05, 2),
        )
        components.append(component)
    return DpmDetector(
        label="thing", spec=VOC_PYRAMID, components=add_mirrored_components(components), **options
    )


def compute_reference_fhog(rgb, cell):
    """Return fHOG features, without the outer ring of cells."""
    height, width, _ = rgb.shape
    rows, columns = int(height / cell + 0.5), int(width / cell + 0.5)
    y, x = np.mgrid[1 : rows * cell - 1, 1 : columns * cell - 1].reshape(2, -1)
    source_y, source_x = np.minimum(y, height - 2), np.minimum(x, width - 2)
    image = rgb.astype(float)
    gradients = (
        image[source_y, source_x + 1]
        - image[source_y, source_x - 1]
        + 1j * (image[source_y + 1, source_x] - image[source_y - 1, source_x])
    )
    squares = gradients.real**2 + gradients.imag**2
    steepest = gradients[np.arange(len(y)), squares.argmax(axis=1)]
    dots = (steepest[:, None] * np.exp(-1j * np.radians(20 * np.arange(9))).round(4)).real
    nearest = abs(dots).argmax(axis=1)
    bins = nearest + 9 * (dots[np.arange(len(y)), nearest] < 0)
    histograms = np.zeros((18, rows + 2, columns + 2))
    cell_y, cell_x = (y + 0.5) / cell + 0.5, (x + 0.5) / cell + 0.5
    for row_offset, column_offset in product((0, 1), repeat=2):
        row, column = cell_y.astype(int) + row_offset, cell_x.astype(int) + column_offset
        weights = (1 - abs(cell_y - row)) * (1 - abs(cell_x - column))
        np.add.at(histograms, (bins, row, column), abs(steepest) * weights)
    histograms = histograms[:, 1:-1, 1:-1]
    histograms = np.concatenate([histograms, histograms[:9] + histograms[9:]])
    energy = (histograms[18:] ** 2).sum(axis=0)
    block_energy = energy[1:, 1:] + energy[:-1, 1:] + energy[1:, :-1] + energy[:-1, :-1]
    gains = (block_energy + 0.0001) ** -0.5
    factors = np.array([gains[1:, 1:], gains[:-1, 1:], gains[1:, :-1], gains[:-1, :-1]])
    clipped = np.minimum(factors[:, None] * histograms[:, 1:-1, 1:-1], 0.2)
    energies = 0.2357 * clipped[:, :18].sum(axis=1)
    return np.concatenate([clipped.sum(axis=0) / 2, energies, np.zeros_like(energies[:1])])


def compute_reference_scores(model, pyramid, level_index):
    """Return {(y, x, component): score} on one level, relative to its first cell."""
    shapes = np.array([component.shape for component in model.components])
    pad = shapes.max(axis=0)
    min_filter_shape = np.minimum(shapes.min(axis=0), 6)
    part_padding = 16

    def pad_level(level, extra_cells):
        sides = [(0, 0), *((side + 1 + extra_cells,) * 2 for side in pad)]
        values = np.pad(pyramid[level], sides)
        values[31] = np.pad(pyramid[level][31], sides[1:], constant_values=1)
        return values

    root_level = pad_level(level_index, 0)
    part_level = pad_level(level_index - 10, part_padding)
    scores = {}
    last_anchor = np.array(part_level.shape[1:]) - 2 * part_padding - min_filter_shape
    displacements = np.arange(-4, 5)
    for component_index, component in enumerate(model.components):
        roots = (
            correlate(root_level, component.root, "valid")[0]
            + component.biases[int(level_index >= 10)]
        )
        responses = [correlate(part_level, part, "valid")[0] for part in component.parts]
        costs = (
            component.quadratic_costs[..., None] * displacements**2
            + component.linear_costs[..., None] * displacements
        )
        for position, score in np.ndenumerate(roots):
            anchors = 2 * np.array(position) - pad + component.anchors
            if (anchors >= 0).all() and (anchors <= last_anchor).all():
                for response, (y, x), cost in zip(
                    responses, anchors + part_padding, costs, strict=True
                ):
                    neighborhood = response[y - 4 : y + 5, x - 4 : x + 5]
                    score += (neighborhood - cost[0][:, None] - cost[1]).max()
                scores[*(position - pad - 1).tolist(), component_index] = score
    return scores


if __name__ == "__main__":
    digest = hashlib.sha256()
    rng = np.random.default_rng(0)
    sizes = [(1, 1), (2, 70), (22, 22), (23, 64), (65, 65), (700, 90), (40, 530)]
    for seed, size in enumerate(sizes + rng.integers(20, 200, (12, 2)).tolist()):
        shapes = rng.integers(1, (12, 20), (2, 2))
        model = make_random_part_model(
            shapes, seed % 3, seed, cascade_threshold=-np.inf if seed % 2 else 0.3
        )
        model = model.configured(exact=seed % 4 == 1, min_height=12 if seed == 7 else None)
        pyramid = Pyramid.from_image(generate_texture(*size), model.spec, model.level_range)
        detections = model.scan(pyramid)
        for values in (
            detections.scores,
            detections.windows,
            model.extract_features(pyramid, detections.windows),
        ):
            digest.update(values.tobytes())
    print(digest.hexdigest())
