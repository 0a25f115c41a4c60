// The search of h0_boruvka.py, for a vector of a leaf's points at once. They visit a node if any of them must.

namespace dpt {

template <class T, class Tree, class Forest> struct Packet {
    static constexpr int L = LANES<T>;
    static constexpr T FAR = __builtin_inf();
    using V = Vec<T>;
    using K = Keys<T>;

    const Tree& tree;
    const Forest& forest;
    const int round, first_slot, row, nodes, dimensions;
    const T* own;
    // A lane that does not search has a negative `best`, which nothing beats.
    V best;
    K label, best_index = NO_POINT, found = -1;

    Packet(const Tree& tree, const Forest& forest, int round, int first_slot)
        : tree(tree), forest(forest), round(round), first_slot(first_slot),
          row(first_slot / tree.slots * tree.slots), nodes(first_slot / tree.slots * 2 * tree.first_leaf),
          dimensions(tree.dimensions) {
        own = tree.coordinates.data + i64(first_slot / LEAF * LEAF) * dimensions + first_slot % LEAF;
        label = convert<Key<T>>(load<L>(forest.labels.data + first_slot));
    }

    DPT_INLINE Key<T>* bound_of(int label) const { return reinterpret_cast<Key<T>*>(forest.bounds.data + label); }

    DPT_INLINE int start_of(int node, int height) const { return row + ((node << height) - tree.first_leaf) * LEAF; }

    DPT_INLINE K improves(V length, int index) const {
        return (length < best) | ((length == best) & (K(index) < best_index));
    }

    // Returns the squared distances to a node's box, or FAR in the lanes that have nothing to find there.
    DPT_INLINE V reach(int node, int height) const {
        const T* box = tree.boxes.data + 2 * i64(nodes + node) * dimensions;
        V squares = 0;
        for (int axis = 0; axis < dimensions; ++axis) {
            const V at = load<L>(own + axis * LEAF);
            const V gap = greater(greater(box[2 * axis] - at, at - box[2 * axis + 1]), V(0));
            squares += gap * gap;
        }
        // An empty node may start beyond the row.
        const int first_label = forest.labels.data[lesser(start_of(node, height), row + tree.slots - 1)];
        const K only_label = forest.mixed.data[nodes + node] == round ? -1 : first_label;
        return improves(squares, tree.lowest_indices.data[nodes + node]) & (label != only_label) ? squares : V(FAR);
    }

    DPT_INLINE void scan(int start) {
        constexpr int AT_ONCE = 8;
        for (int first = 0; first < LEAF; first += AT_ONCE) {
            const T* others = tree.coordinates.data + i64(start) * dimensions + first;
            V squares[AT_ONCE] = {};
            for (int axis = 0; axis < dimensions; ++axis) {
                const V at = load<L>(own + axis * LEAF);
#pragma unroll
                for (int other = 0; other < AT_ONCE; ++other) {
                    const V gap = at - others[axis * LEAF + other];
                    squares[other] += gap * gap;
                }
            }
            // Most leaves offer nothing, which their minimum shows without a chain of comparisons.
            V least = FAR;
#pragma unroll
            for (int other = 0; other < AT_ONCE; ++other) {
                squares[other] = label != K(forest.labels.data[start + first + other]) ? squares[other] : V(FAR);
                least = lesser(least, squares[other]);
            }
            if (!any(least <= best)) continue;
            K index = NO_POINT, slot = -1;
#pragma unroll
            for (int other = 0; other < AT_ONCE; ++other) {
                const K offered = tree.indices.data[start + first + other];
                const K earlier = (squares[other] == least) & (offered < index);
                index = earlier ? offered : index;
                slot = earlier ? K(start + first + other) : slot;
            }
            const K better = (least < best) | ((least == best) & (index < best_index));
            best = better ? least : best;
            best_index = better ? index : best_index;
            found = better ? slot : found;
        }
    }

    // Lengths are not negative, so they are ordered as their bits are.
    static DPT_INLINE Key<T> least_bits(V lengths) { return __builtin_reduce_min(__builtin_bit_cast(K, lengths)); }

    DPT_INLINE void traverse() {
        int node = tree.first_leaf + (first_slot - row) / LEAF, height = 0, trail = tree.first_leaf - 1;
        while (node) {
            bool near = any(reach(node, height) < FAR);
            while (near && height) {
                node *= 2, --height;
                const Key<T> left = least_bits(reach(node, height)), right = least_bits(reach(node + 1, height));
                const int* const lowest = tree.lowest_indices.data + nodes + node;
                node += (right < left) | ((right == left) & (lowest[1] < lowest[0]));
                trail = 2 * trail + (greater(left, right) < Bits<T>::INFINITE);
                near = lesser(left, right) < Bits<T>::INFINITE;
            }
            if (near) scan(start_of(node, 0));
            if (!trail) return;
            const int up = __builtin_ctz(trail);
            node = node >> up ^ 1, trail = trail >> up ^ 1, height += up;
        }
    }

    DPT_INLINE void search() {
        const auto neighbours = load<L>(forest.neighbours.data + first_slot);
        const V lengths = load<L>(forest.lengths.data + first_slot);
        K bounds;
        for (int lane = 0; lane < L; ++lane) {
            const int named = forest.labels.data[first_slot + lane];
            bounds[lane] = __atomic_load_n(bound_of(greater(named, 0)), __ATOMIC_RELAXED);
        }
        best = __builtin_bit_cast(V, bounds);
        const K searching = (label >= 0) & convert<Key<T>>(neighbours < 0) & (lengths <= best);
        if (!any(searching)) return;
        best = searching ? best : V(-1);
        traverse();
        store(forest.neighbours.data + first_slot, greater(neighbours, convert<int>(found)));
        store(forest.lengths.data + first_slot, greater(lengths, best));
        const K bits = __builtin_bit_cast(K, best);
        for (int lane = 0; lane < L; ++lane) {
            if (found[lane] < 0) continue;
            Key<T>* const bound = bound_of(label[lane]);
            if (bits[lane] < __atomic_load_n(bound, __ATOMIC_RELAXED))
                __atomic_fetch_min(bound, Key<T>(bits[lane]), __ATOMIC_RELAXED);
        }
    }
};

template <class Tree, class Forest>
void search_jobs(const wp::array_t<wp::int64>& ticket, const Tree& tree, const Forest& forest, int round) {
    using T = __remove_cvref(decltype(*tree.coordinates.data));
    constexpr i64 SLOTS = SEARCH_JOB * LEAF;
    const i64 slots = tree.indices.shape[0];
    for (i64 job; (job = take_job(ticket)) < (slots + SLOTS - 1) / SLOTS;) {
        for (int slot = job * SLOTS; slot < lesser((job + 1) * SLOTS, slots); slot += LANES<T>) {
            Packet<T, Tree, Forest> packet(tree, forest, round, slot);
            if (forest.mixed.data[packet.nodes + 1] == round) packet.search();
        }
    }
}

}  // namespace dpt
