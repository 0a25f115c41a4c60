// Building the trees of h0_kd_tree.py by selection, and depth first, so that a subtree's points stay in the cache.

namespace dpt {

template <class T, class Tree> struct Splitter {
    // A coordinate's key, above its point's index.
    using Pair = typename Bits<T>::Pair;

    const Tree& tree;
    const T* cloud;
    Pair* pairs;
    i64 row;

    DPT_INLINE const T* point(int slot) const { return cloud + i64(unsigned(pairs[slot])) * tree.dimensions; }

    int widest_axis(int start, int count) const {
        const int step = greater(count / SAMPLES, 1), samples = lesser(count, SAMPLES);
        const T* drawn[SAMPLES];
        // Evenly spaced samples could all lie in one column of a lattice.
        for (int sample = 0; sample < samples; ++sample)
            drawn[sample] = point(start + sample * step + (sample * 40503 & 0xFFFF & (step - 1)));
        int chosen = 0;
        T widest = -1;
        for (int axis = 0; axis < tree.dimensions; ++axis) {
            T low = drawn[0][axis], high = low;
            for (int sample = 1; sample < samples; ++sample)
                low = lesser(low, drawn[sample][axis]), high = greater(high, drawn[sample][axis]);
            if (high - low > widest) widest = high - low, chosen = axis;
        }
        return chosen;
    }

    void halve(int start, int width) {
        const int count = lesser(width, tree.points - start);
        if (count <= width / 2) return;
        const int axis = widest_axis(start, count);
        for (int slot = start; slot < start + count; ++slot) {
            const Key<T> key = total_key<T>(__builtin_bit_cast(Key<T>, point(slot)[axis]));
            const typename Bits<T>::Unsigned rising = key ^ ~Bits<T>::MOST;
            pairs[slot] = Pair(rising) << 8 * sizeof(T) | unsigned(pairs[slot]);
        }
        select_least(pairs + start, count, width / 2);
    }

    void build(int start, int width) {
        if (start >= tree.slots) return;
        if (width > LEAF) {
            halve(start, width);
            build(start, width / 2);
            build(start + width / 2, width / 2);
            return;
        }
        T* const leaf = tree.coordinates.data + (row + start) * tree.dimensions;
        for (int lane = 0, slot = start; lane < LEAF; ++lane, ++slot) {
            const bool real = slot < tree.points;
            tree.indices.data[row + slot] = real ? int(pairs[slot]) : NO_POINT;
            for (int axis = 0; axis < tree.dimensions; ++axis)
                leaf[axis * LEAF + lane] = real ? point(slot)[axis] : T(__builtin_inf());
        }
    }
};

// A job halves one run of `width` slots, or builds its whole subtree. `scratch` keeps the order between levels.
template <class T, class Tree>
void split_jobs(const wp::array_t<wp::int64>& ticket, const Tree& tree, const T* staged, void* scratch, int width,
                bool to_leaves) {
    const i64 runs = (tree.slots - 1) / width + 1, batch = tree.indices.shape[0] / tree.slots;
    for (i64 job; (job = take_job(ticket)) < batch * runs;) {
        const i64 item = job / runs, row = item * tree.slots;
        auto* const pairs = static_cast<typename Bits<T>::Pair*>(scratch) + row;
        if (width == tree.first_leaf * LEAF)
            for (int slot = 0; slot < tree.points; ++slot) pairs[slot] = slot;
        Splitter<T, Tree> splitter{tree, staged + item * tree.points * tree.dimensions, pairs, row};
        const int start = job % runs * width;
        to_leaves ? splitter.build(start, width) : splitter.halve(start, width);
    }
}

}  // namespace dpt
