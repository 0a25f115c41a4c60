"""Borůvka's algorithm over a k-d tree. In each round every component takes its shortest edge to another.

Edges are ordered by (squared distance, i, j), so the edges taken form no cycle, and the order in which
threads run does not matter. Three things spare most points a search after the first rounds:

- A point's nearest outsider stays so until the two are joined, and its distance is a lower bound after that.
- The shortest edge that a component has so far bounds the searches of all its points.
- A node whose points all lie in the searcher's component is passed over.

The distance to a box is summed as that to a point is, so rounding cannot make it the larger.
"""

from functools import cache
from typing import Any, NamedTuple

import warp as wp

from dpt.kernels.h0_clouds import lowerer, reader
from dpt.kernels.h0_kd_tree import LEAF, NO_POINT, tree_type
from dpt.kernels.h0_prim import LAST, edge_code
from dpt.kernels.simd import simd_kernel, simd_options

# Leaves in a job of the simd search.
SEARCH_JOB = 16
# Beyond every squared distance, and short of the padding's.
_UNBOUNDED = {wp.float32: 3.0e38, wp.float64: 1.0e308}


@cache
def forest_type(dtype: type) -> Any:
    @wp.struct
    class Forest:
        # For each slot: the slot that names its component, or -1 in the padding.
        labels: wp.array[wp.int32]
        # The slot of the nearest point in another component, or -1 if it is not known.
        neighbours: wp.array[wp.int32]
        # The squared distance to that point, or else a lower bound on it.
        lengths: wp.array[dtype]
        # For each component: the one that it has joined, and the length and code of its shortest edge.
        parents: wp.array[wp.int32]
        bounds: wp.array[dtype]
        codes: wp.array[wp.int64]
        # For each node: the last round in which it held more than one component.
        mixed: wp.array[wp.int32]

    return Forest


@wp.func
def _root(parents: wp.array[wp.int32], start: int) -> int:
    """Follow the pointers, halving the path. Threads may race, since any ancestor will do."""
    label = start
    above = parents[label]
    while above != label:
        further = parents[above]
        if further == above:
            return above
        parents[label] = further
        label = further
        above = parents[label]
    return label


class RoundKernels(NamedTuple):
    start: wp.Kernel
    relabel: wp.Kernel
    break_ties: wp.Kernel
    join: wp.Kernel


@cache
def round_kernels(dtype: type) -> RoundKernels:
    kernel = wp.kernel(module=f"{__name__}.{dtype.__name__}", enable_backward=False)
    KdTree, Forest, unbounded = tree_type(dtype), forest_type(dtype), _UNBOUNDED[dtype]
    lower_length, lower_code = lowerer(dtype), lowerer(wp.int64)

    @wp.func
    def code_of(tree: KdTree, slot: int, neighbour: int) -> wp.int64:
        return edge_code(tree.indices[slot], tree.indices[neighbour]) & ~wp.int64(1)

    @kernel
    def start_forest(first: int, tree: KdTree, forest: Forest, out_edges: wp.array[wp.int64]) -> None:
        slot = first + wp.tid()
        forest.labels[slot] = wp.where(tree.indices[slot] == NO_POINT, -1, slot)
        forest.neighbours[slot] = -1
        forest.lengths[slot] = dtype(0)
        forest.parents[slot] = slot
        forest.bounds[slot] = dtype(unbounded)
        out_edges[slot] = LAST

    @kernel
    def relabel(first: int, tree: KdTree, forest: Forest, round: int) -> None:
        """Name the components, offer the edges that still leave them, and mark the nodes that are mixed."""
        slot = first + wp.tid()
        if forest.labels[slot] < 0:
            return
        label = _root(forest.parents, forest.labels[slot])
        forest.labels[slot] = label
        if label == slot:
            forest.codes[slot] = LAST
        neighbour = forest.neighbours[slot]
        if neighbour >= 0:
            if _root(forest.parents, forest.labels[neighbour]) == label:
                forest.neighbours[slot] = -1
            else:
                lower_length(forest.bounds, label, forest.lengths[slot])
        item = slot // tree.slots
        place = slot - item * tree.slots
        if place == 0:
            return
        if _root(forest.parents, forest.labels[slot - 1]) != label:
            node = tree.first_leaf + place // LEAF
            before = tree.first_leaf + (place - 1) // LEAF
            while node != before:
                node, before = node >> 1, before >> 1
            # Whichever thread marks a node goes on to its parent.
            nodes = item * 2 * tree.first_leaf
            while node > 0 and forest.mixed[nodes + node] != round:
                forest.mixed[nodes + node] = round
                node = node >> 1

    @kernel
    def break_ties(first: int, tree: KdTree, forest: Forest) -> None:
        slot = first + wp.tid()
        neighbour = forest.neighbours[slot]
        if neighbour >= 0:
            label = forest.labels[slot]
            if forest.lengths[slot] == forest.bounds[label]:
                lower_code(forest.codes, label, code_of(tree, slot, neighbour))

    @kernel
    def join(first: int, tree: KdTree, forest: Forest, out_edges: wp.array[wp.int64]) -> None:
        """A component joins another only once, so its slot holds the edge."""
        slot = first + wp.tid()
        label = forest.labels[slot]
        if label == slot:
            forest.bounds[slot] = dtype(unbounded)
        neighbour = forest.neighbours[slot]
        if neighbour < 0:
            return
        code = code_of(tree, slot, neighbour)
        if code == forest.codes[label]:
            other = forest.labels[neighbour]
            # Of two components that chose the same edge, the first stays.
            if other < label or forest.codes[other] != code:
                forest.parents[label] = other
                out_edges[label] = code

    return RoundKernels(start_forest, relabel, break_ties, join)


@cache
def search_kernel(dtype: type) -> wp.Kernel:
    KdTree, Forest, lower, read = tree_type(dtype), forest_type(dtype), lowerer(dtype), reader(dtype)

    @wp.func
    def column_of(tree: KdTree, slot: int) -> int:
        return slot // LEAF * LEAF * tree.dimensions + slot % LEAF

    @wp.func
    def to_box(tree: KdTree, slot: int, node: int) -> dtype:
        column = column_of(tree, slot)
        squares = dtype(0)
        for axis in range(tree.dimensions):
            own = read(tree.coordinates, column + axis * LEAF)
            box = 2 * (node * tree.dimensions + axis)
            gap = wp.max(wp.max(read(tree.boxes, box) - own, own - read(tree.boxes, box + 1)), dtype(0))
            squares += gap * gap
        return squares

    @wp.func
    def to_point(tree: KdTree, slot: int, other: int) -> dtype:
        column, other_column = column_of(tree, slot), column_of(tree, other)
        squares = dtype(0)
        for axis in range(0, tree.dimensions * LEAF, LEAF):
            gap = read(tree.coordinates, column + axis) - read(tree.coordinates, other_column + axis)
            squares += gap * gap
        return squares

    @wp.func
    def precedes(length: dtype, index: int, other_length: dtype, other_index: int) -> bool:
        """Of two equal edges from a point, the one to the lower index comes first."""
        return length < other_length or (length == other_length and index < other_index)

    @wp.kernel(module="unique", enable_backward=False)
    def search(first: int, tree: KdTree, forest: Forest, round: int) -> None:
        """Find a point's nearest outsider, from its own leaf outward."""
        slot = first + wp.tid()
        item = slot // tree.slots
        nodes = item * 2 * tree.first_leaf
        label = forest.labels[slot]
        if label < 0 or forest.neighbours[slot] >= 0 or forest.mixed[nodes + 1] != round:
            return
        best = forest.bounds[label]
        if forest.lengths[slot] > best:
            return
        found = int(-1)
        best_index = int(NO_POINT)
        node = tree.first_leaf + (slot - item * tree.slots) // LEAF
        height = int(0)
        # A bit for each level from here up: the sibling is still to be visited. It stands in for a stack.
        trail = tree.first_leaf - 1
        while node > 0:
            start = item * tree.slots + ((node << height) - tree.first_leaf) * LEAF
            near = precedes(
                to_box(tree, slot, nodes + node), tree.lowest_indices[nodes + node], best, best_index
            )
            if near and forest.mixed[nodes + node] != round:
                near = forest.labels[start] != label
            if near and height > 0:
                left = nodes + 2 * node
                to_left, to_right = to_box(tree, slot, left), to_box(tree, slot, left + 1)
                right = precedes(to_right, tree.lowest_indices[left + 1], to_left, tree.lowest_indices[left])
                node, height, trail = 2 * node + wp.where(right, 1, 0), height - 1, 2 * trail + 1
                continue
            if near:
                for other in range(start, start + LEAF):
                    if forest.labels[other] != label:
                        length = to_point(tree, slot, other)
                        if precedes(length, tree.indices[other], best, best_index):
                            best, found = length, other
                            best_index = tree.indices[other]
                lower(forest.bounds, label, best)
                bound = forest.bounds[label]
                if bound < best:
                    best, best_index, found = bound, NO_POINT, -1
            while node > 1 and (trail & 1) == 0:
                node, height, trail = node >> 1, height + 1, trail >> 1
            # Past the root this gives 0.
            node, trail = node ^ 1, trail ^ 1
        forest.neighbours[slot] = found
        forest.lengths[slot] = wp.max(best, forest.lengths[slot])

    return search


@cache
def simd_search_kernel(dtype: type) -> wp.Kernel:
    KdTree, Forest = tree_type(dtype), forest_type(dtype)

    options = simd_options("h0_keys.h", "h0_boruvka.h", LEAF=LEAF, NO_POINT=NO_POINT, SEARCH_JOB=SEARCH_JOB)

    @simd_kernel("dpt::search_jobs(ticket, tree, forest, round);", options)
    def simd_search(tree: KdTree, forest: Forest, round: int) -> None: ...

    return simd_search
