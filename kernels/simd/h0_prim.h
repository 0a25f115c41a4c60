// Prim's algorithm with a vector of points at a time. The order of edges is that of h0_prim.py.

namespace dpt {

template <class T> struct Prim {
    static constexpr int L = LANES<T>, GROUP = 4 * L, KEY_BITS = 8 * sizeof(T);
    // No key is below this, so a point in the tree is never updated. One less wraps to the highest key.
    static constexpr Key<T> MOST = Bits<T>::MOST, IN_TREE = -MOST - 1;
    using K = Keys<T>;
    using Unsigned = typename Bits<T>::Unsigned;
    using U = Vec<Unsigned>;
    using Pair = typename Bits<T>::Pair;

    const T *matrix, *buffer_end;
    int points, padded, joined;
    // For each point: its shortest edge to the tree, and that edge's other end (-1 once in the tree).
    Key<T>* keys;
    Key<T>* nearest;
    Key<T>* group_minima;
    T* last_row;
    Pair *tree, *spare;
    K largest_magnitude;

    // `scratch` is SIMD_ROWS rows of at least `padded` values, which leaves room to align it.
    Prim(const T* matrix, const T* buffer_end, int points, T* scratch)
        : matrix(matrix), buffer_end(buffer_end), points(points), padded((points + GROUP - 1) / GROUP * GROUP) {
        static_assert(SIMD_ROWS >= 8 && SIMD_PADDING % GROUP == 0);
        keys = reinterpret_cast<Key<T>*>((reinterpret_cast<u64>(scratch) + 63) & ~u64(63));
        nearest = keys + padded;
        last_row = reinterpret_cast<T*>(keys + 2 * padded);
        tree = reinterpret_cast<Pair*>(keys + 3 * padded);
        spare = reinterpret_cast<Pair*>(keys + 5 * padded);
        group_minima = keys + 7 * padded;
        for (int point = 0; point < padded; ++point) {
            const bool outside = point > 0 && point < points;
            keys[point] = outside ? MOST : IN_TREE;
            nearest[point] = outside ? 0 : -1;
        }
        joined = 0;
        largest_magnitude = 0;
    }

    static DPT_INLINE K wrapping_add(K a, K b) {
        return __builtin_bit_cast(K, __builtin_bit_cast(U, a) + __builtin_bit_cast(U, b));
    }

    DPT_INLINE const T* row() const { return matrix + i64(joined) * points; }

    // Adds one edge, while fetching `upcoming`, the row that the thread will read next.
    DPT_INLINE void grow(int edge, const T* upcoming) {
        // The padding reads on into the next row, which is harmless except at the end of the buffer.
        const T* values = row();
        if (buffer_end - values < padded) {
            for (int point = 0; point < points; ++point) last_row[point] = values[point];
            values = last_row;
        }
        Key<T>* const __restrict keys = this->keys;
        Key<T>* const __restrict nearest = this->nearest;
        Key<T>* const __restrict minima = group_minima;
        const int padded = this->padded;
        const K newest = joined;
        K lowest = MOST, magnitude = largest_magnitude;
        for (int group = 0; group < padded; group += GROUP) {
            for (int byte = 0; byte < 4 * VECTOR_BYTES; byte += 64)
                __builtin_prefetch(reinterpret_cast<const char*>(upcoming + group) + byte);
            K least = MOST;
#pragma unroll
            for (int vector = 0; vector < 4; ++vector) {
                const int at = group + vector * L;
                const K bits = load_bits(values + at), key = total_key<T>(bits);
                const K held = load<L>(keys + at), inside = load<L>(nearest + at);
                // Of two equal edges to a point, the one from the lower index comes first.
                const K better = wrapping_add(key, newest < inside) < held;
                const K kept = lesser(key, held);
                store(keys + at, kept);
                store(nearest + at, better ? newest : inside);
                least = lesser(least, wrapping_add(kept, -1));
                magnitude = greater(magnitude, bits & MOST);
            }
            store(minima + group / 4, least);
            lowest = lesser(lowest, least);
        }
        largest_magnitude = magnitude;

        // Only groups that hold the shortest length need their (i, j) compared.
        const K target = __builtin_reduce_min(lowest), shortest = wrapping_add(target, 1);
        Vec<unsigned, L> first = ~0u;
        for (int group = 0; group < padded; group += GROUP) {
            if (!any(load<L>(minima + group / 4) == target)) continue;
#pragma unroll
            for (int vector = 0; vector < 4; ++vector) {
                const int at = group + vector * L;
                // A point in the tree has -1 as its higher end, which makes its code all ones.
                const auto inside = convert<unsigned>(load<L>(nearest + at));
                const auto point = convert<unsigned>(lane_numbers<Key<T>>()) + unsigned(at);
                const auto code = lesser(inside, point) << 16 | greater(inside, point);
                first = lesser(first, code | convert<unsigned>(load<L>(keys + at) != shortest));
            }
        }
        const unsigned code = __builtin_reduce_min(first);
        const int i = code >> 16, j = code & 0xFFFF;
        joined = nearest[i] < 0 ? j : i;
        keys[joined] = IN_TREE;
        nearest[joined] = -1;
        tree[edge] = code;
    }

    // Writes the sorted edges. Returns false if the matrix holds NaN off its diagonal.
    bool finish(int* edges) {
        for (int edge = 0; edge < points - 1; ++edge) {
            const i64 code = tree[edge];
            const auto bits = __builtin_bit_cast(Key<T>, matrix[(code >> 16) * points + (code & 0xFFFF)]);
            tree[edge] |= Pair(Unsigned(total_key<T>(bits) ^ IN_TREE)) << KEY_BITS;
        }
        const Pair* sorted = merge_sort(tree, spare, points - 1);
        for (int edge = 0; edge < points - 1; ++edge) {
            edges[2 * edge] = unsigned(sorted[edge]) >> 16;
            edges[2 * edge + 1] = unsigned(sorted[edge]) & 0xFFFF;
        }
        if (!any(largest_magnitude > Bits<T>::INFINITE)) return true;
        // What was seen may have been the diagonal, or the padding.
        bool missing = false;
        for (i64 i = 0; i < points; ++i)
            for (i64 j = 0; j < points; ++j) missing |= (i != j) & __builtin_isnan(matrix[i * points + j]);
        return !missing;
    }
};

// Spans the matrices from `first` to `last`, of which there are at most SMALL_TREES.
template <class T>
bool span_small(const T* first, const T* last, const T* buffer_end, int points, T* scratch, int* edges) {
    const int area = points * points, count = (last - first) / area;
    // The last few matrices of a buffer may have too little behind them for a whole row to be read.
    int quick = 0;
    SmallPrim<T> trees[SMALL_TREES];
    for (; quick < count && buffer_end - first >= (quick + 1) * area - points + SMALL_POINTS; ++quick)
        trees[quick].begin(first + quick * area, points, points);
    if (quick) grow_together(trees, quick);
    bool clean = true;
    for (int tree = 0; tree < count; ++tree, edges += (points - 1) * 2) {
        const T* const matrix = first + tree * area;
        if (tree < quick && trees[tree].succeeded()) {
            trees[tree].list_edges(edges);
            sort_small<T>(edges, points - 1, [&](int i, int j) { return matrix[i * points + j]; });
            continue;
        }
        Prim<T> general(matrix, buffer_end, points, scratch);
        for (int edge = 0; edge < points - 1; ++edge) general.grow(edge, general.row());
        clean &= general.finish(edges);
    }
    return clean;
}

// A job is `together` matrices. With two large ones a thread alternates between them: the row that one needs next
// is not known until its round ends, and is fetched from memory during the other's. Unless `asymmetries` is null,
// each matrix is measured too, while it is in the cache.
template <class T>
bool prim_jobs(int worker, const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& distances, int together,
               const wp::array_t<T>& scratch, int* edges, T* asymmetries) {
    const i64 batch = distances.shape[0], points = distances.shape[1], area = points * points;
    const i64 share = i64(scratch.shape[1]) * scratch.shape[2];
    const T* const end = distances.data + batch * area;
    T* const own = scratch.data + worker * together * share;
    bool clean = true;
    for (i64 item; (item = take_job(ticket) * together) < batch;) {
        const i64 last = lesser(item + together, batch);
        const T* const matrix = distances.data + item * area;
        int* const tree = edges + item * (points - 1) * 2;
        const auto measure = [&] {
            for (i64 one = item; asymmetries && one < last; ++one)
                asymmetries[one] = measure_asymmetry(distances.data + one * area, points);
        };
        if (points <= SMALL_POINTS) {
            measure();
            clean &= span_small(matrix, distances.data + last * area, end, points, own, tree);
            continue;
        }
        Prim<T> one(matrix, end, points, own);
        if (last - item == 2) {
            Prim<T> other(matrix + area, end, points, own + share);
            for (int edge = 0; edge < points - 1; ++edge) {
                one.grow(edge, other.row());
                other.grow(edge, one.row());
            }
            clean &= other.finish(tree + (points - 1) * 2);
        } else {
            for (int edge = 0; edge < points - 1; ++edge) one.grow(edge, one.row());
        }
        clean &= one.finish(tree);
        measure();
    }
    return clean;
}

}  // namespace dpt
