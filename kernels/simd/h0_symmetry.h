// A bound on the ratio of the two measures of h0_symmetry.py, comparing 8x8 blocks with their mirror images.

namespace dpt {

template <class T, class V> struct Asymmetry {
    // Roots are slow, so this is the measure's square. One that vanishes or overflows is overstated.
    V worst = 0, largest = 0;

    DPT_INLINE void add(V a, V b) {
        const V infinity = __builtin_inff(), smallest = sizeof(T) == 4 ? T(__FLT_MIN__) : T(__DBL_MIN__);
        worst = greater(a == b ? V(0) : lesser(abs(a - b) * (abs(a) + abs(b)) + smallest, infinity), worst);
        largest = greater(abs(a) < infinity ? abs(a) : V(0), largest);
    }
};

// Interleaves within halves twice, then exchanges halves: each shuffle is one instruction on AVX2.
template <class V> DPT_INLINE void transpose(V (&rows)[8]) {
    V pairs[8], quads[8];
    for (int i = 0; i < 8; i += 2) {
        pairs[i] = __builtin_shufflevector(rows[i], rows[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
        pairs[i + 1] = __builtin_shufflevector(rows[i], rows[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
    }
    for (int i = 0; i < 4; ++i) {
        const int from = i / 2 * 4 + i % 2;
        quads[2 * i] = __builtin_shufflevector(pairs[from], pairs[from + 2], 0, 1, 8, 9, 4, 5, 12, 13);
        quads[2 * i + 1] = __builtin_shufflevector(pairs[from], pairs[from + 2], 2, 3, 10, 11, 6, 7, 14, 15);
    }
    for (int i = 0; i < 4; ++i) {
        rows[i] = __builtin_shufflevector(quads[i], quads[i + 4], 0, 1, 2, 3, 8, 9, 10, 11);
        rows[i + 4] = __builtin_shufflevector(quads[i], quads[i + 4], 4, 5, 6, 7, 12, 13, 14, 15);
    }
}

template <class T>
DPT_INLINE void compare_block(const T* matrix, i64 points, i64 i, i64 j, Asymmetry<T, Vec<T, 8>>& found) {
    using V = Vec<T, 8>;
    const V lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    V upper[8], lower[8];
    for (int k = 0; k < 8; ++k) {
        upper[k] = load<8>(matrix + (i + k) * points + j);
        lower[k] = load<8>(matrix + (j + k) * points + i);
    }
    transpose(lower);
    if (j < i + 8)
        for (int k = 0; k < 8; ++k) {
            const auto above_diagonal = lanes > T(i + k - j);
            upper[k] = above_diagonal ? upper[k] : V(0);
            lower[k] = above_diagonal ? lower[k] : V(0);
        }
    auto differs = upper[0] != lower[0];
    for (int k = 1; k < 8; ++k) differs |= upper[k] != lower[k];
    // Leaving out the sizes in an equal block can only overstate the ratio.
    if (any(differs))
        for (int k = 0; k < 8; ++k) found.add(upper[k], lower[k]);
}

template <class T> T measure_asymmetry(const T* matrix, i64 points) {
    const auto ratio = [](T worst, T largest) { return worst ? sqrt(worst) / largest : T(0); };
    if (points < 8) {
        Asymmetry<T, T> found;
        for (i64 i = 0; i < points; ++i)
            for (i64 j = i + 1; j < points; ++j) found.add(matrix[i * points + j], matrix[j * points + i]);
        return ratio(found.worst, found.largest);
    }
    // A last block that would overhang is moved back, and sees some pairs twice.
    Asymmetry<T, Vec<T, 8>> found;
    constexpr i64 TILE = 128;
    const i64 last = points - 8;
    for (i64 top = 0; top < points; top += TILE)
        for (i64 left = top; left < points; left += TILE)
            for (i64 i = top; i < lesser(top + TILE, points); i += 8)
                for (i64 j = greater(left, i); j < lesser(left + TILE, points); j += 8)
                    compare_block(matrix, points, lesser(i, last), lesser(j, last), found);
    return ratio(__builtin_reduce_max(found.worst), __builtin_reduce_max(found.largest));
}

}  // namespace dpt
