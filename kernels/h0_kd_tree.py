"""A k-d tree without pointers for each cloud of a batch.

A cloud's points are put in a row of slots, LEAF to a leaf, with the padding at the end. Node 1 is the root,
and the children of node n are 2n and 2n + 1. A node at height h covers a run of LEAF << h slots, so the tree
is built from the top by ordering each run along its widest axis until its halves are apart. Splits are by
rank, so outliers and clusters do not unbalance it.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from dpt.kernels.h0_clouds import reader
from dpt.kernels.h0_keys import total_key
from dpt.kernels.h0_prim import LAST

LEAF = 16
NO_POINT = 0x7FFFFFFF
# How many of a run's points choose its axis.
_SAMPLES = 32


@cache
def tree_type(dtype: type) -> Any:
    @wp.struct
    class KdTree:
        points: int
        dimensions: int
        slots: int
        # A power of two, and half the nodes of a cloud.
        first_leaf: int
        # For each slot, its point's index in the cloud, or NO_POINT.
        indices: wp.array[wp.int32]
        # (leaves, dimensions, LEAF). The padding is infinitely far.
        coordinates: wp.array[dtype]
        # (nodes, dimensions, 2): the lowest and highest coordinates. An empty box is infinitely far.
        boxes: wp.array[dtype]
        lowest_indices: wp.array[wp.int32]

    return KdTree


class TreeKernels(NamedTuple):
    choose_axes: wp.Kernel
    key_points: wp.Kernel
    place_points: wp.Kernel


@cache
def tree_kernels(dtype: type) -> TreeKernels:
    kernel = wp.kernel(module=f"{__name__}.{dtype.__name__}", enable_backward=False)
    KdTree, read = tree_type(dtype), reader(dtype)

    @wp.func
    def index_at(tree: KdTree, entries: wp.array[wp.vec2l], width: int, row: int, slot: int) -> int:
        """Return the point in a slot. The root's run, which `entries` does not yet hold, is in order."""
        if width == tree.first_leaf * LEAF:
            return slot
        return int(entries[row + slot][0])

    @kernel
    def choose_axes(
        first: int,
        tree: KdTree,
        staged: wp.array[dtype],
        entries: wp.array[wp.vec2l],
        width: int,
        out_axes: wp.array[wp.int32],
    ) -> None:
        run = first + wp.tid()
        runs = (tree.slots - 1) // width + 1
        item = run // runs
        start = (run - item * runs) * width
        count = wp.min(width, tree.points - start)
        step = wp.max(count // _SAMPLES, 1)
        widest = dtype(-1)
        for axis in range(tree.dimensions):
            low = dtype(wp.inf)
            high = -low
            for sample in range(wp.min(count, _SAMPLES)):
                # Evenly spaced samples could all lie in one column of a lattice.
                slot = start + sample * step + (((sample * 40503) & 0xFFFF) & (step - 1))
                point = item * tree.points + index_at(tree, entries, width, item * tree.slots, slot)
                value = read(staged, point * tree.dimensions + axis)
                low = wp.where(value < low, value, low)
                high = wp.where(value > high, value, high)
            if high - low > widest:
                widest = high - low
                out_axes[run] = axis

    @kernel
    def key_points(
        first: int,
        tree: KdTree,
        staged: wp.array[dtype],
        axes: wp.array[wp.int32],
        width: int,
        entries: wp.array[wp.vec2l],
    ) -> None:
        at = first + wp.tid()
        item = at // tree.slots
        slot = at - item * tree.slots
        index = index_at(tree, entries, width, at - slot, slot)
        key = LAST
        if index < tree.points:
            axis = axes[item * ((tree.slots - 1) // width + 1) + slot // width]
            key = total_key(read(staged, (item * tree.points + index) * tree.dimensions + axis))
        entries[at] = wp.vec2l(wp.int64(index), key)

    @kernel
    def place_points(first: int, tree: KdTree, staged: wp.array[dtype], entries: wp.array[wp.vec2l]) -> None:
        at = first + wp.tid()
        item = at // tree.slots
        index = index_at(tree, entries, LEAF, item * tree.slots, at - item * tree.slots)
        tree.indices[at] = wp.where(index < tree.points, index, NO_POINT)
        for axis in range(tree.dimensions):
            value = dtype(wp.inf)
            if index < tree.points:
                value = read(staged, (item * tree.points + index) * tree.dimensions + axis)
            tree.coordinates[(at // LEAF * tree.dimensions + axis) * LEAF + at % LEAF] = value

    return TreeKernels(choose_axes, key_points, place_points)


@cache
def bounding_kernel(dtype: type) -> wp.Kernel:
    KdTree, read = tree_type(dtype), reader(dtype)

    @wp.kernel(module="unique", enable_backward=False)
    def bound_nodes(first: int, tree: KdTree, nodes: int) -> None:
        """Find the boxes and lowest indices of the level with `nodes` nodes, from the level below."""
        item = (first + wp.tid()) // nodes
        node = nodes + (first + wp.tid()) % nodes
        own = item * 2 * tree.first_leaf + node
        # The node's children, or the slots of a leaf.
        left = own + node
        start = item * tree.slots + (node - nodes) * LEAF
        count = wp.clamp(tree.points - (node - nodes) * LEAF, 0, LEAF)
        lowest = int(NO_POINT)
        if nodes == tree.first_leaf:
            for lane in range(count):
                lowest = wp.min(lowest, tree.indices[start + lane])
        else:
            lowest = wp.min(tree.lowest_indices[left], tree.lowest_indices[left + 1])
        tree.lowest_indices[own] = lowest
        for axis in range(tree.dimensions):
            low = dtype(wp.inf)
            high = -low
            if nodes == tree.first_leaf:
                for lane in range(count):
                    value = read(tree.coordinates, start * tree.dimensions + axis * LEAF + lane)
                    low = wp.where(value < low, value, low)
                    high = wp.where(value > high, value, high)
            else:
                one = 2 * (left * tree.dimensions + axis)
                other = one + 2 * tree.dimensions
                low = wp.min(tree.boxes[one], tree.boxes[other])
                high = wp.max(tree.boxes[one + 1], tree.boxes[other + 1])
            tree.boxes[2 * (own * tree.dimensions + axis)] = low
            tree.boxes[2 * (own * tree.dimensions + axis) + 1] = high

    return bound_nodes
