// Euclidean spanning trees of clouds of at most SMALL_POINTS points, through their squared distances.

namespace dpt {

// Writes a matrix of SMALL_POINTS columns. `by_axis` has room for that many points.
template <class T> void square_distances(const T* cloud, int points, int dimensions, T* by_axis, T* matrix) {
    constexpr int L = LANES<T>, ROWS = 4;
    for (int point = 0; point < SMALL_POINTS; ++point) {
        const T* const from = cloud + i64(lesser(point, points - 1)) * dimensions;
#pragma clang loop vectorize(disable)
        for (int axis = 0; axis < dimensions; ++axis) by_axis[axis * SMALL_POINTS + point] = from[axis];
    }
    for (int row = 0; row < points; row += ROWS)
        for (int column = 0; column < SMALL_POINTS; column += 2 * L) {
            Vec<T, 2 * L> squares[ROWS] = {};
            for (const T* axis = by_axis; axis < by_axis + dimensions * SMALL_POINTS; axis += SMALL_POINTS) {
                const auto others = load<2 * L>(axis + column);
#pragma unroll
                for (int r = 0; r < ROWS; ++r) squares[r] += (others - axis[row + r]) * (others - axis[row + r]);
            }
            for (int r = 0; r < ROWS; ++r) store(matrix + (row + r) * SMALL_POINTS + column, squares[r]);
        }
}

template <class T> DPT_INLINE double distance(const T* one, const T* other, int dimensions) {
    Vec<double, 8> sums = 0;
    int axis = 0;
    for (; axis + 8 <= dimensions; axis += 8) {
        const auto gap = convert<double>(load<8>(one + axis)) - convert<double>(load<8>(other + axis));
        sums += gap * gap;
    }
    const auto half = sums.lo + sums.hi;
    double squares = (half[0] + half[1]) + (half[2] + half[3]);
#pragma clang loop vectorize(disable) unroll(disable)
    for (; axis < dimensions; ++axis) squares += (double(one[axis]) - other[axis]) * (double(one[axis]) - other[axis]);
    return __builtin_sqrt(squares);
}

// Returns false if a cloud needs the general kernels: for a tie, a fault, or squares that leave T's range.
// Each worker's `scratch` has SMALL_POINTS values for each axis, and as many more to align them.
template <class T>
bool small_cloud_jobs(const wp::array_t<wp::int64>& ticket, const T* clouds, i64 batch, int points, int dimensions,
                      T* scratch, int* out_edges) {
    alignas(64) T matrices[SMALL_TREES][SMALL_POINTS * SMALL_POINTS];
    T* const by_axis = reinterpret_cast<T*>((reinterpret_cast<u64>(scratch) + 63) & ~u64(63));
    const i64 size = i64(points) * dimensions;
    SmallPrim<T> trees[SMALL_TREES];
    for (i64 first; (first = take_job(ticket) * SMALL_TREES) < batch;) {
        const int count = lesser<i64>(SMALL_TREES, batch - first);
        for (int tree = 0; tree < count; ++tree) {
            square_distances(clouds + (first + tree) * size, points, dimensions, by_axis, matrices[tree]);
            trees[tree].begin(matrices[tree], SMALL_POINTS, points);
        }
        grow_together(trees, count);
        for (int tree = 0; tree < count; ++tree) {
            const T* const cloud = clouds + (first + tree) * size;
            int* const edges = out_edges + (first + tree) * (points - 1) * 2;
            if (!trees[tree].succeeded()) return false;
            trees[tree].list_edges(edges);
            sort_small<double>(edges, points - 1, [&](i64 i, i64 j) {
                return distance(cloud + i * dimensions, cloud + j * dimensions, dimensions);
            });
            if (matrices[tree][edges[0] * SMALL_POINTS + edges[1]] < T(0x1p-80)) return false;
        }
    }
    return true;
}

}  // namespace dpt
