// Spanning trees of at most SMALL_POINTS points, where Prim's rounds are short and wait on one another.
// Several trees grow in turn, which hides that wait. Ties, signs and NaN are left to h0_prim.h.

namespace dpt {

// Returns a bit for each lane of a comparison.
template <class K, int N> DPT_INLINE u64 lane_bits(Vec<K, N> mask) {
    const auto flags = __builtin_convertvector(mask < 0, Vec<bool, N>);
    u64 bits = 0;
    __builtin_memcpy(&bits, &flags, sizeof flags);
    return bits & ((u64(1) << N) - 1);
}

template <class T> struct SmallPrim {
    static constexpr int L = LANES<T>, VECTORS = SMALL_POINTS / L;
    using K = Keys<T>;
    using U = Vec<typename Bits<T>::Unsigned>;

    // The bits of each point's shortest edge to the tree, and that edge's other end. A point in the tree holds
    // -1, which is below every length as a signed number, and above every length as an unsigned one.
    K lengths[VECTORS], nearest[VECTORS];
    K tied;
    U highest;
    u64 also_shortest;
    const T* matrix;
    int stride, points, joined;

    // Every row must be readable for SMALL_POINTS values.
    void begin(const T* values, int row_stride, int count) {
        matrix = values, stride = row_stride, points = count, joined = 0;
        tied = 0, highest = 0, also_shortest = 0;
        for (int v = 0; v < VECTORS; ++v) {
            const K point = lane_numbers<Key<T>>() + v * L;
            lengths[v] = K(Bits<T>::MOST) | (point == 0) | (point >= count);
            nearest[v] = 0;
        }
    }

    DPT_INLINE void grow() {
        const T* const row = matrix + joined * stride;
        const K newest = joined;
        K kept[VECTORS], ties = tied;
        U least = -1, most = highest;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            const K bits = load_bits(row + v * L), held = lengths[v];
            ties |= bits == held;
            most = greater(most, __builtin_bit_cast(U, bits));
            nearest[v] = bits < held ? newest : nearest[v];
            kept[v] = lesser(bits, held);
            least = lesser(least, __builtin_bit_cast(U, kept[v]));
        }
        tied = ties, highest = most;
        const K shortest = __builtin_reduce_min(least);
        u64 found = 0;
#pragma unroll
        for (int v = 0; v < VECTORS; ++v) {
            const K joins = kept[v] == shortest;
            found |= lane_bits(joins) << (v * L);
            lengths[v] = kept[v] | joins;
        }
        also_shortest |= found & (found - 1);
        joined = lesser(__builtin_ctzll(found), points - 1);
    }

    bool succeeded() const {
        return !also_shortest && !any(tied) && __builtin_reduce_max(highest) < u64(Bits<T>::INFINITE);
    }

    // Writes each edge as its two ends, in no order.
    void list_edges(int* edges) const {
        for (int point = 1; point < points; ++point) {
            const int other = reinterpret_cast<const Key<T>*>(nearest)[point];
            edges[2 * point - 2] = lesser(point, other), edges[2 * point - 1] = greater(point, other);
        }
    }
};

template <class T> DPT_INLINE void grow_together(SmallPrim<T>* trees, int count) {
    for (int edge = 1; edge < trees[0].points; ++edge)
        for (int tree = 0; tree < count; ++tree) trees[tree].grow();
}

// Sorts edges by (length(i, j), i, j). Each counts those before it, which for so few is quicker than merging.
template <class T, class Length> void sort_small(int* edges, int count, Length length) {
    constexpr int L = LANES<T>;
    Key<T> keys[SMALL_POINTS] = {}, codes[SMALL_POINTS] = {}, places[SMALL_POINTS];
    // Gathers and scatters are slower than these plain loops.
#pragma clang loop vectorize(disable)
    for (int edge = 0; edge < count; ++edge) {
        const int i = edges[2 * edge], j = edges[2 * edge + 1];
        keys[edge] = total_key<T>(__builtin_bit_cast(Key<T>, T(length(i, j))));
        codes[edge] = i << 16 | j;
    }
    // The codes are compared only if the keys alone leave two edges in one place.
    const auto rank = [&](auto precedes) {
        Keys<T> place[SMALL_POINTS / L] = {};
        for (int edge = 0; edge < count; ++edge)
            for (int v = 0; v < SMALL_POINTS / L; ++v) place[v] = precedes(edge, v * L) ? place[v] + 1 : place[v];
        __builtin_memcpy(places, place, sizeof places);
        Key<T> total = 0;
        for (int edge = 0; edge < count; ++edge) total += places[edge];
        return total == count * (count - 1) / 2;
    };
    const auto is_shorter = [&](int edge, int at) { return keys[edge] < load<L>(keys + at); };
    if (!rank(is_shorter))
        rank([&](int edge, int at) {
            return is_shorter(edge, at) | ((keys[edge] == load<L>(keys + at)) & (codes[edge] < load<L>(codes + at)));
        });
#pragma clang loop vectorize(disable)
    for (int edge = 0; edge < count; ++edge)
        edges[2 * places[edge]] = codes[edge] >> 16, edges[2 * places[edge] + 1] = codes[edge] & 0xFFFF;
}

}  // namespace dpt
