// Moving four adjacent numbers a lane between memory and vectors. One 128-bit load fetches all that a
// bilinear sample needs, which is several times faster than four hardware gathers.

namespace dpt {

template <class T, T... I> struct Indices {};
template <int N> using UpTo = __make_integer_seq<Indices, int, N>;

// Element j of every lane's four.
template <class V> struct Quad {
    V at[4];
};

template <class T, int N, int... I> DPT_INLINE Vec<T, 2 * N> join(Vec<T, N> low, Vec<T, N> high, Indices<int, I...>) {
    return __builtin_shufflevector(low, high, I...);
}

// Transposes each 4x4 block of four vectors. It is its own inverse.
template <class T, int N, int... I> DPT_INLINE Quad<Vec<T, N>> transpose(const Quad<Vec<T, N>>& q, Indices<int, I...>) {
#define DPT_ZIP_ONES(x, y, half) __builtin_shufflevector(x, y, ((I & ~3) + half + (I & 3) / 2 + (I & 1) * N)...)
#define DPT_ZIP_TWOS(x, y, half) __builtin_shufflevector(x, y, ((I & ~3) + half + (I & 1) + (I & 2) / 2 * N)...)
    const Vec<T, N> a = DPT_ZIP_ONES(q.at[0], q.at[1], 0), b = DPT_ZIP_ONES(q.at[0], q.at[1], 2);
    const Vec<T, N> c = DPT_ZIP_ONES(q.at[2], q.at[3], 0), d = DPT_ZIP_ONES(q.at[2], q.at[3], 2);
    return {{DPT_ZIP_TWOS(a, c, 0), DPT_ZIP_TWOS(a, c, 2), DPT_ZIP_TWOS(b, d, 0), DPT_ZIP_TWOS(b, d, 2)}};
#undef DPT_ZIP_ONES
#undef DPT_ZIP_TWOS
}

// The fours of lanes `lane`, `lane + 4`, ... side by side.
template <int N, class Address> DPT_INLINE Vec<float, N> every_fourth(Address address, int lane) {
    if constexpr (N == 4) {
        return convert<float>(load<4>(address(lane)));
    } else {
        const auto low = every_fourth<N / 2>(address, lane);
        return join(low, every_fourth<N / 2>(address, lane + N / 2), UpTo<N>{});
    }
}

// `address(lane)` points at that lane's four numbers.
template <int N, class Address> DPT_INLINE Quad<Vec<float, N>> load_quads(Address address) {
    Quad<Vec<float, N>> rows;
#pragma unroll
    for (int j = 0; j < 4; ++j) rows.at[j] = every_fourth<N>(address, j);
    return transpose(rows, UpTo<N>{});
}

// Lane after lane, so lanes may share an address.
template <class T, int N, class Address> DPT_INLINE void add_quads(Address address, const Quad<Vec<T, N>>& q) {
    const auto rows = transpose(q, UpTo<N>{});
#pragma unroll
    for (int lane = 0; lane < N; ++lane) {
        const Vec<T, N> row = rows.at[lane & 3];
        const int first = lane & ~3;
        T* to = address(lane);
        store(to, load<4>(to) + Vec<T, 4>{row[first], row[first + 1], row[first + 2], row[first + 3]});
    }
}

}  // namespace dpt
