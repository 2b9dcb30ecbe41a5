"""The convex step of the latent SVM: the optimal weights for fixed positives and negatives.

The objective is half the largest squared norm among the components, plus C times the hinge losses.
Components form mirrored pairs that share their weights; those with even indices are learned.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import Bounds, minimize
from scipy.special import logsumexp, softmax
from threadpoolctl import threadpool_limits

from fastpyr.core.channels.fhog import FhogChannels
from fastpyr.core.common.arrays import Array, Float32Array, Float64Array, UInt8Array
from fastpyr.core.detectors.dpm.components import MAX_DISPLACEMENT, Component, mirror_cells
from fastpyr.core.kernels.compilation import kernel
from fastpyr.core.kernels.simd import convert, fma, load, splat, store

# Columns of `DpmDetector.features`. The part displacements are followed by the cells.
COMPONENT_COLUMN = 0
_OCTAVE_COLUMN = 1
HEADER_COLUMN_COUNT = 2

_MIN_QUADRATIC_COST = 0.001  # so that displacing a part always has a cost
_DEFORMATION_SCALE = 0.1  # of the solver's deformation variables, whose features are large
_DEFORMATION_PENALTY = 10  # the weight of a deformation cost in the norm
_SOFTMAX_SHARPNESS = 100  # of the smooth maximum of the norms
_HINGE_SMOOTHING = 0.1  # the width of the hinge's quadratic segment; L-BFGS needs a smooth loss
_SOLVER_OPTIONS = {"maxiter": 80, "ftol": 1e-7, "gtol": 0}
_LANE_COUNT = 32  # divides the number of cell values of every example


class SvmSolution(NamedTuple):
    components: list[Component]
    objective: float
    positive_scores: Float64Array
    negative_scores: Float64Array


def add_mirrored_components(components: Sequence[Component]) -> tuple[Component, ...]:
    """Return each component followed by its mirror image."""
    return tuple(
        view for component in components for view in (component, component.create_mirror())
    )


def _flatten_filters(parts: Array, root: Array) -> Array:
    return np.concatenate([parts.ravel(), root.ravel()])


class _ComponentProblem:
    """One component and its examples.

    The variables are filter weights, quadratic costs, linear costs, the octave bias and the bias.
    """

    def __init__(
        self, component: Component, features: UInt8Array, signs: Array, window_ids: Array
    ) -> None:
        self.component = component
        self.signs = signs
        self.window_ids = window_ids
        self.window_starts = np.flatnonzero(np.diff(window_ids, prepend=-1))
        self.weight_count = component.parts.size + component.root.size

        part_count = len(component.parts)
        first_cell_column = HEADER_COLUMN_COUNT + 2 * part_count
        is_mirrored = features[:, COMPONENT_COLUMN] % 2 == 1
        self.cells = np.ascontiguousarray(features[:, first_cell_column:][:, : self.weight_count])
        cell_indices = self._unflatten_filters(np.arange(self.weight_count))
        mirror_permutation = _flatten_filters(*map(mirror_cells, cell_indices))
        self.cells[is_mirrored] = self.cells[is_mirrored].take(mirror_permutation, axis=1)

        displacements = features[:, HEADER_COLUMN_COUNT:first_cell_column] - float(MAX_DISPLACEMENT)
        displacements[is_mirrored, 1::2] *= -1
        deformations = -_DEFORMATION_SCALE * np.hstack([displacements**2, displacements])
        octave_signs = features[:, _OCTAVE_COLUMN] * 2.0 - 1
        self.extra_features = np.column_stack([deformations, octave_signs, np.ones(len(features))])

        steps = FhogChannels().steps[:, None, None]
        self.quantization_steps = _flatten_filters(
            steps * np.ones_like(component.parts), steps * np.ones_like(component.root)
        )
        # Center the features, or the bias would be coupled to every weight.
        cell_sums = self.cells.sum(axis=0, dtype=np.int64) * self.quantization_steps
        extra_sums = self.extra_features.sum(axis=0)[:-1]
        self.mean = np.r_[cell_sums, extra_sums, 0] / max(len(features), 1)

        deformation_penalty = _DEFORMATION_PENALTY * _DEFORMATION_SCALE**2
        self.penalties = np.r_[
            np.ones(self.weight_count), np.full(4 * part_count, deformation_penalty), 2, 0
        ]
        self.lower_bounds = np.full(len(self.penalties), -np.inf)
        quadratic_costs = slice(self.weight_count, self.weight_count + 2 * part_count)
        self.lower_bounds[quadratic_costs] = _MIN_QUADRATIC_COST / _DEFORMATION_SCALE

    def _unflatten_filters(self, weights: Array) -> tuple[Array, Array]:
        parts, root = np.split(weights, [self.component.parts.size])
        return parts.reshape(self.component.parts.shape), root.reshape(self.component.root.shape)

    def encode_variables(self) -> Float64Array:
        component = self.component
        weights = _flatten_filters(component.parts, component.root)
        costs = (
            np.r_[component.quadratic_costs.ravel(), component.linear_costs.ravel()]
            / _DEFORMATION_SCALE
        )
        octave_bias = np.diff(component.biases) / 2
        variables = np.r_[weights, costs, octave_bias, component.biases.mean()].astype(float)
        variables[-1] += variables @ self.mean
        return np.asarray(variables)

    def decode_component(self, variables: Float64Array) -> Component:
        parts, root = self._unflatten_filters(variables[: self.weight_count])
        costs = (variables[self.weight_count : -2] * _DEFORMATION_SCALE).astype(np.float32)
        quadratic_costs, linear_costs = np.split(costs.reshape(-1, 2), 2)
        octave_bias, bias = variables[-2:]
        return replace(
            self.component,
            root=root,
            parts=parts,
            quadratic_costs=quadratic_costs,
            linear_costs=linear_costs,
            biases=bias - variables @ self.mean + octave_bias * np.array([-1, 1]),
        )

    def compute_scores(self, variables: Float64Array) -> Float64Array:
        weights = (variables[: self.weight_count] * self.quantization_steps).astype(np.float32)
        lane_sums = np.empty((len(self.cells), _LANE_COUNT), np.float32)
        _compute_dot_products(self.cells, weights, lane_sums)
        cell_scores = lane_sums.sum(axis=1, dtype=float)
        extra_scores = self.extra_features @ variables[self.weight_count :]
        return np.asarray(cell_scores + extra_scores - variables @ self.mean)

    def compute_loss(self, variables: Float64Array) -> tuple[float, Float64Array]:
        """Return the total hinge loss and its gradient, over each window's best part placement."""
        scores = self.compute_scores(variables)
        rows = np.lexsort((-scores, self.window_ids))[self.window_starts]
        slacks = np.maximum(1 - self.signs[rows] * scores[rows], 0)
        rows = rows[slacks > 0]
        slacks = slacks[slacks > 0]
        slopes = np.minimum(slacks / _HINGE_SMOOTHING, 1)
        # A positive also represents its mirror image, which the other component would match.
        sample_weights = np.where(self.signs[rows] > 0, 2, 1)
        loss = float(sample_weights @ (slopes * (slacks - slopes * _HINGE_SMOOTHING / 2)))

        coefficients = -self.signs[rows] * sample_weights * slopes
        cell_gradient = np.zeros(self.weight_count, np.float32)
        _accumulate_rows(self.cells, rows, coefficients.astype(np.float32), cell_gradient)
        extra_gradient = coefficients @ self.extra_features[rows]
        gradient = np.r_[cell_gradient * self.quantization_steps, extra_gradient]
        return loss, gradient - coefficients.sum() * self.mean


def solve_svm(
    components: Sequence[Component],
    positives: UInt8Array,
    negatives: UInt8Array,
    window_ids: Array,
    cost: float,
) -> SvmSolution:
    """Optimize `components` on rows of `DpmDetector.features`.

    Negatives with equal `window_ids` are part placements of one example.
    """
    problems = []
    example_indices = []
    for pair_index, component in enumerate(components):
        positive_rows = np.flatnonzero(positives[:, COMPONENT_COLUMN] // 2 == pair_index)
        negative_rows = np.flatnonzero(negatives[:, COMPONENT_COLUMN] // 2 == pair_index)
        negative_rows = negative_rows[np.argsort(window_ids[negative_rows], kind="stable")]
        features = np.concatenate([positives[positive_rows], negatives[negative_rows]])
        signs = np.repeat([1, -1], [len(positive_rows), len(negative_rows)])
        ids = np.r_[np.arange(len(positive_rows)), len(positive_rows) + window_ids[negative_rows]]
        problems.append(_ComponentProblem(component, features, signs, ids))
        example_indices.append(np.r_[positive_rows, len(positives) + negative_rows])
    offsets = np.cumsum([len(problem.penalties) for problem in problems])[:-1]

    def compute_objective(all_variables: Float64Array) -> tuple[float, Float64Array]:
        blocks = list(zip(problems, np.split(all_variables, offsets), strict=True))
        norms = np.array([problem.penalties @ variables**2 / 2 for problem, variables in blocks])
        logits = _SOFTMAX_SHARPNESS * norms
        objective = logsumexp(logits) / _SOFTMAX_SHARPNESS
        gradients = []
        for (problem, variables), weight in zip(blocks, softmax(logits), strict=True):
            loss, gradient = problem.compute_loss(variables)
            objective += cost * loss
            gradients.append(weight * problem.penalties * variables + cost * gradient)
        return objective, np.concatenate(gradients)

    with threadpool_limits(1):  # threads gain nothing at this size, and would reorder sums
        result = minimize(
            compute_objective,
            np.concatenate([problem.encode_variables() for problem in problems]),
            jac=True,
            method="L-BFGS-B",
            bounds=Bounds(np.concatenate([problem.lower_bounds for problem in problems])),
            options=_SOLVER_OPTIONS,
        )
        solved_components = []
        scores = np.empty(len(positives) + len(negatives))
        solved_variables = np.split(result.x, offsets)
        for problem, variables, rows in zip(
            problems, solved_variables, example_indices, strict=True
        ):
            solved_components.append(problem.decode_component(variables))
            scores[rows] = problem.compute_scores(variables)
    return SvmSolution(solved_components, float(result.fun), *np.split(scores, [len(positives)]))


@kernel
def _compute_dot_products(
    cells: UInt8Array, weights: Float32Array, lane_sums: Float32Array
) -> None:
    for row in range(len(cells)):
        total = splat(np.float32(0), _LANE_COUNT)
        for x in range(0, len(weights), _LANE_COUNT):
            values = convert(load(cells, (row, x), _LANE_COUNT), np.float32)
            total = fma(values, load(weights, x, _LANE_COUNT), total)
        store(lane_sums, (row, 0), total)


@kernel
def _accumulate_rows(
    cells: UInt8Array, rows: Array, coefficients: Float32Array, total: Float32Array
) -> None:
    for index in range(len(rows)):
        for x in range(0, len(total), _LANE_COUNT):
            values = convert(load(cells, (rows[index], x), _LANE_COUNT), np.float32)
            store(total, x, fma(values, coefficients[index], load(total, x, _LANE_COUNT)))
