// The dual step of total variation, a row of voxels at a time. The maths is that of total_variation.py.

namespace dpt::tv {

constexpr int JOB_VOXELS = 1 << 15;

struct Fields {
    float* target;
    const float* steps;
    float* dual[3];
    float* volume;
    wp::vec3i sizes;
    wp::vec3 scales;
    wp::vec2 bounds;
    float rate, weight;
    bool descends;
};

// `back` is the distance to the previous voxel along each axis, or zero on a first plane.
template <int N> DPT_INLINE void primal(const Fields& f, i64 i, const i64 (&back)[3]) {
    using V = Vec<float, N>;
    V divergence = 0.0f;
    for (int axis = 0; axis < 3; ++axis) {
        const V before = back[axis] ? load<N>(f.dual[axis] + i - back[axis]) : V(0.0f);
        divergence += f.scales[axis] * (load<N>(f.dual[axis] + i) - before);
    }
    const V step = load<N>(f.steps + i);
    V target = load<N>(f.target + i);
    if (f.descends) store(f.target + i, target = load<N>(f.volume + i) - step * target);
    const V value = lesser(V(f.bounds[1]), greater(V(f.bounds[0]), target + step * divergence));
    store(f.volume + i, step == 0.0f ? V(0.0f) : value);
}

// `ahead` is the distance to the next voxel along each axis, or zero on a last plane.
template <int N> DPT_INLINE void dual(const Fields& f, i64 i, const i64 (&ahead)[3]) {
    using V = Vec<float, N>;
    V longest = 0.0f, moved[3], squared = 0.0f;
    for (int axis = 0; axis < 3; ++axis) longest = greater(longest, load<N>(f.steps + i + ahead[axis]));
    const V rate = f.rate / greater(load<N>(f.steps + i) + longest, V(float(LEAST_REACH))), here = load<N>(f.volume + i);
    for (int axis = 0; axis < 3; ++axis) {
        const V slope = f.scales[axis] * (load<N>(f.volume + i + ahead[axis]) - here);
        moved[axis] = load<N>(f.dual[axis] + i) + rate * slope;
        squared += moved[axis] * moved[axis];
    }
    const V shrink = f.weight / greater(V(f.weight), sqrt(squared));
    for (int axis = 0; axis < 3; ++axis) store(f.dual[axis] + i, moved[axis] * shrink);
}

inline void half_step(const wp::array_t<wp::int64>& ticket, const Fields f, bool is_dual) {
    constexpr int N = LANES<float>;
    const i64 nx = f.sizes[0], ny = f.sizes[1], nz = f.sizes[2], job_rows = (JOB_VOXELS + nx - 1) / nx;
    for (i64 first; (first = take_job(ticket) * job_rows) < ny * nz;)
        for (i64 row = first; row < lesser(first + job_rows, ny * nz); ++row) {
            const i64 y = row % ny, z = row / ny, end = (row + 1) * nx;
            i64 i = row * nx;
            if (is_dual) {
                const i64 next_row = y + 1 < ny ? nx : 0, next_plane = z + 1 < nz ? nx * ny : 0;
                for (; i + N < end; i += N) dual<N>(f, i, {1, next_row, next_plane});
                for (; i < end; ++i) dual<1>(f, i, {i + 1 < end, next_row, next_plane});
            } else {
                const i64 last_row = y ? nx : 0, last_plane = z ? nx * ny : 0;
                if (row == 0) primal<1>(f, i++, {0, 0, 0});
                for (; i + N <= end; i += N) primal<N>(f, i, {1, last_row, last_plane});
                for (; i < end; ++i) primal<1>(f, i, {1, last_row, last_plane});
            }
        }
}

}  // namespace dpt::tv
