"""Evaluation of boosted trees on a vector of windows, in integer arithmetic."""

from typing import Any

import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros

from fastpyr.core.common.arrays import Array, Int32Array
from fastpyr.core.kernels.compilation import inline_function, inline_overload, subroutine
from fastpyr.core.kernels.simd import (
    LANES,
    UNPACK_ORDER,
    WIDE_LANES,
    Vector,
    convert,
    interleave_bytes,
    load,
    mask_to_bits,
    maximum,
    minimum,
    permute_bytes,
    pin_to_register,
    reinterpret,
    splat,
    store,
    where,
)
from fastpyr.core.trees.ensemble import MAX_BLOCK_SUM, TREES_PER_BLOCK, TreeEnsemble

WINDOWS_PER_VECTOR = WIDE_LANES
MAX_UNROLLED_DEPTH = 5  # deeper trees have too many nodes to test them all
_EXIT_CHECK_MASK = 3  # check whether any window is still active after every fourth tree


def build_node_table(trees: TreeEnsemble, thresholds: Array) -> Array:
    """Return one row of uint64 words per tree. Loads limit the scan, so each holds several values.

    A row has four sections: the low bytes of the margin increments, their high bytes, the
    thresholds, and the feature offsets. A uint16 threshold is for a rectangle, with four offsets.
    """
    tree_count, node_count = thresholds.shape
    leaf_count = node_count + 1
    increment_bytes = trees.margin_increments.view(np.uint8).reshape(tree_count, leaf_count, 2)
    increments = np.zeros((tree_count, 2, max(leaf_count, 16)), np.uint8)
    increments[..., :leaf_count] = increment_bytes.transpose(0, 2, 1)
    padded_thresholds = np.zeros(
        (tree_count, 8 * leaf_count // thresholds.itemsize), thresholds.dtype
    )
    if thresholds.dtype == np.uint16:
        padded_thresholds[:, : 4 * node_count] = thresholds.repeat(4, axis=1)
        offsets = np.zeros((tree_count, 4 * node_count), np.uint32)
    else:
        padded_thresholds[:, :node_count] = thresholds
        offsets = np.zeros((tree_count, leaf_count), np.uint32)
    sections = (increments.reshape(tree_count, -1), padded_thresholds, offsets)
    return np.hstack([section.view(np.uint64) for section in sections])


def get_feature_offsets(table: Array, node_count: int) -> Array:
    """Return a writable uint32 view of the feature offsets of a node table."""
    leaf_count = node_count + 1
    first_word = max(leaf_count, 16) // 4 + leaf_count
    return table.view(np.uint32)[:, 2 * first_word :]


@inline_function
def _count_increment_words(node_count: int) -> int:
    """Return the length of each of a row's first two sections."""
    return max(node_count + 1, 16) // 8


@inline_function
def _get_offset(tree: Array, node_count: int, index: int) -> Any:
    first_word = 2 * _count_increment_words(node_count) + node_count + 1
    word = tree[np.uint64(first_word + (index >> 1))]
    return word >> np.uint64(32 * (index & 1)) & np.uint64(2**32 - 1)


def _exceeds_threshold(*_arguments: Any) -> Vector:
    """Return whether a node's feature is above its threshold. `tree` is a row of the table."""


@inline_overload(_exceeds_threshold)
def _select_comparison(cells: Any, tree: Any, node_count: Any, node: Any) -> Any:
    def compare_cell(cells: Any, tree: Any, node_count: Any, node: Any) -> Vector:
        thresholds = load(tree, 2 * _count_increment_words(node_count) + 2 * (node >> 4), 2)
        threshold = permute_bytes(
            thresholds, pin_to_register(splat(np.uint8(node & 15), WINDOWS_PER_VECTOR))
        )
        return load(cells, _get_offset(tree, node_count, node), WINDOWS_PER_VECTOR) > threshold

    def compare_rectangle(cells: Any, tree: Any, node_count: Any, node: Any) -> Vector:
        total = load(cells, _get_offset(tree, node_count, 4 * node), WINDOWS_PER_VECTOR)
        total -= load(cells, _get_offset(tree, node_count, 4 * node + 1), WINDOWS_PER_VECTOR)
        total -= load(cells, _get_offset(tree, node_count, 4 * node + 2), WINDOWS_PER_VECTOR)
        total += load(cells, _get_offset(tree, node_count, 4 * node + 3), WINDOWS_PER_VECTOR)
        threshold = splat(tree[np.uint64(2 * _count_increment_words(node_count) + node)], LANES)
        return total > reinterpret(threshold, np.uint16)

    return compare_cell if cells.dtype.bitwidth == 8 else compare_rectangle


def _select_cells(*_arguments: Any) -> Vector:
    """Return each window's feature at the node that the masks `goes_left` lead to from `node`."""


@inline_overload(_select_cells)
def _overload_selection(cells: Any, tree: Any, node_count: Any, node: Any, goes_left: Any) -> Any:
    def load_cells(cells: Any, tree: Any, node_count: Any, node: Any, goes_left: Any) -> Vector:
        return load(cells, _get_offset(tree, node_count, node), WINDOWS_PER_VECTOR)

    def select_child(cells: Any, tree: Any, node_count: Any, node: Any, goes_left: Any) -> Vector:
        left = _select_cells(cells, tree, node_count, 2 * node + 1, goes_left[1:])
        right = _select_cells(cells, tree, node_count, 2 * node + 2, goes_left[1:])
        return where(goes_left[0], left, right)

    return select_child if len(goes_left) else load_cells


def _descend_levels(*_arguments: Any) -> Vector:
    """Return each window's leaf below `nodes`, with one comparison for each item of `depth`."""


@inline_overload(_descend_levels)
def _overload_descent(cells: Any, tree: Any, nodes: Any, goes_left: Any, depth: Any) -> Any:
    node_count = (1 << len(goes_left) + len(depth)) - 1

    def get_leaves(cells: Any, tree: Any, nodes: Any, goes_left: Any, depth: Any) -> Vector:
        return nodes - node_count

    def descend(cells: Any, tree: Any, nodes: Any, goes_left: Any, depth: Any) -> Vector:
        thresholds = _look_up_bytes(tree, 2 * _count_increment_words(node_count), node_count, nodes)
        is_left = _select_cells(cells, tree, node_count, 0, goes_left) <= thresholds
        children = nodes + nodes + where(is_left, splat(np.uint8(1), WINDOWS_PER_VECTOR), 2)
        return _descend_levels(cells, tree, children, goes_left + (is_left,), depth[1:])  # noqa: RUF005

    return descend if len(depth) else get_leaves


def _find_leaves(*_arguments: Any) -> Vector:
    """Return each window's leaf below `node`, without branches. `depth` is a tuple that long."""


@inline_overload(_find_leaves)
def _overload_search(cells: Any, tree: Any, node_count: Any, node: Any, depth: Any) -> Any:
    def descend(cells: Any, tree: Any, node_count: Any, node: Any, depth: Any) -> Vector:
        return _descend_levels(cells, tree, splat(np.uint8(0), WINDOWS_PER_VECTOR), (), depth)

    def get_leaf(cells: Any, tree: Any, node_count: Any, node: Any, depth: Any) -> Vector:
        return pin_to_register(splat(np.uint8(node - node_count), WINDOWS_PER_VECTOR))

    def select_child(cells: Any, tree: Any, node_count: Any, node: Any, depth: Any) -> Vector:
        left = _find_leaves(cells, tree, node_count, 2 * node + 1, depth[1:])
        right = _find_leaves(cells, tree, node_count, 2 * node + 2, depth[1:])
        return where(_exceeds_threshold(cells, tree, node_count, node), right, left)

    if cells.dtype.bitwidth == 8:
        return descend
    return select_child if len(depth) else get_leaf  # rectangle sums are too wide to select


@inline_function
def _traverse_tree(
    cells: Array, tree: Array, node_count: int, active_bits: Any, increments: Int32Array
) -> Vector:
    """Return one tree's margin increments, by following each active window to its leaf."""
    while active_bits:
        lane = trailing_zeros(active_bits)
        node = 0
        while node < node_count:
            right_bits = mask_to_bits(_exceeds_threshold(cells, tree, node_count, node))
            goes_right = right_bits >> np.uint64(UNPACK_ORDER[lane]) & np.uint64(1) != 0
            node = 2 * node + 1 + int(goes_right)
        leaf = node - node_count
        shift = np.uint64(leaf % 8 * 8)
        low_byte = np.uint8(tree[leaf // 8] >> shift)
        high_byte = np.int8(tree[_count_increment_words(node_count) + leaf // 8] >> shift)
        increments[lane] = low_byte + 256 * np.int32(high_byte)
        active_bits &= active_bits - np.uint64(1)
    return convert(load(increments, 0, WINDOWS_PER_VECTOR), np.int16)


@inline_function
def _look_up_bytes(tree: Array, first_word: int, node_count: int, leaves: Vector) -> Vector:
    first_half = load(tree, first_word, 2)
    if node_count < 16:
        return permute_bytes(first_half, leaves)
    second_half = load(tree, first_word + 2, 2)
    indices = leaves & 15
    return where(
        leaves < 16, permute_bytes(first_half, indices), permute_bytes(second_half, indices)
    )


@inline_function
def _evaluate_unrolled_tree(cells: Array, tree: Array, unrolled_depth: Any) -> Vector:
    """Return one tree's margin increments. Selecting bytes is twice as fast as selecting int16."""
    node_count = (1 << len(unrolled_depth)) - 1
    leaves = _find_leaves(cells, tree, node_count, 0, unrolled_depth)
    low_bytes = _look_up_bytes(tree, 0, node_count, leaves)
    high_bytes = _look_up_bytes(tree, _count_increment_words(node_count), node_count, leaves)
    return interleave_bytes(low_bytes, high_bytes)


@subroutine
def evaluate_trees(
    cells: Array,
    table: Array,
    node_count: int,
    unrolled_depth: Any,
    active_mask: Array,
    margins: Int32Array,
) -> Any:
    """Add the trees' increments to `margins`, and return a bit for each accepted window.

    Margins and bits are in UNPACK_ORDER. A window of `active_mask` stays active while its minimum
    margin is above zero. `unrolled_depth` is a tuple as long as the trees are deep, or empty.
    """
    totals = load(margins, 0, WINDOWS_PER_VECTOR)
    zeros = splat(np.uint8(0), WINDOWS_PER_VECTOR)
    min_margins = interleave_bytes(load(active_mask, 0, WINDOWS_PER_VECTOR), zeros)
    for block_start in range(0, len(table), TREES_PER_BLOCK):
        initial_margins = convert(maximum(minimum(totals, MAX_BLOCK_SUM), 0), np.int16)
        block_margins = initial_margins
        for index in range(block_start, min(block_start + TREES_PER_BLOCK, len(table))):
            tree = table[np.uint64(index)]
            if len(unrolled_depth):
                block_margins += _evaluate_unrolled_tree(cells, tree, unrolled_depth)
            else:
                active_bits = mask_to_bits(min_margins > 0)
                block_margins += _traverse_tree(cells, tree, node_count, active_bits, margins)
            min_margins = minimum(min_margins, block_margins)
            if index & _EXIT_CHECK_MASK == _EXIT_CHECK_MASK and not mask_to_bits(min_margins > 0):
                return np.uint64(0)
        totals += convert(block_margins - initial_margins, np.int32)
    store(margins, 0, totals)
    return mask_to_bits(min_margins > 0)
