// The kernel of the voxels in deformation.py, a vector at a time. A tile is one vector wide, and spans the rows
// that share four control points, so the field is evaluated along x once for all of them.

namespace dpt::deform {

enum { SAMPLE, TANGENT, TO_FIELD, TO_VOLUME };
using Rows = Floats[4][3];  // (x, y, z) for each of four rows of control points

template <int SIZE> DPT_INLINE float add_lanes(Vec<float, SIZE> x) {
    if constexpr (SIZE == 2) return x[0] + x[1];
    else return add_lanes<SIZE / 2>(x.lo + x.hi);
}

// `Lattice` is deformation.py's struct.
template <class Lattice> struct Tile {
    const Lattice& lattice;
    int x0, y0, y1, z;

    // Calls visit(j, axis, index in the planes, weights) for each number that acts on the tile.
    template <class Visit> DPT_INLINE void for_controls(Visit visit) const {
        Floats taps[4];
        Ints firsts;
        for (int lane = 0; lane < N; ++lane) {
            const int x = lesser(x0 + lane, lattice.sizes[0] - 1);
            firsts[lane] = lattice.firsts.data[x];
            for (int i = 0; i < 4; ++i) taps[i][lane] = lattice.weights.data[x][i];
        }
        const int top = z * lattice.controls[1] + lattice.firsts.data[lattice.sizes[0] + y0];
        for (int c = firsts[0]; c < firsts[N - 1] + 4; ++c) {
            Floats weights = 0.0f;
            for (int i = 0; i < 4; ++i) weights = firsts == c - i ? taps[i] : weights;
            for (int j = 0; j < 4; ++j)
                for (int axis = 0; axis < 3; ++axis) visit(j, axis, 3 * ((top + j) * lattice.controls[0] + c) + axis, weights);
        }
    }

    // Only the planes from `low` to before `high` are added to.
    DPT_INLINE void run(const float* planes, float* others, float* volume, float* values, int low, int high) const {
        const wp::vec3i sizes = lattice.sizes;
        const int count = lesser(N, sizes[0] - x0), dy = (sizes[1] > 1) * sizes[0], dz = sizes[2] > 1;
        const int steps[4] = {0, dy, dz * sizes[0] * sizes[1], dz * sizes[0] * sizes[1] + dy};
        Rows shifts = {}, sums = {};
        for_controls([&](int j, int axis, int at, Floats weights) {
            shifts[j][axis] += planes[at] * weights;
            if constexpr (MODE == TANGENT) sums[j][axis] += others[at] * weights;
        });
        for (int y = y0; y < y1; ++y) {
            const wp::vec4f down = lattice.weights.data[sizes[0] + y];
            const auto blend = [&](const Rows& rows, int axis) {
                return down[0] * rows[0][axis] + down[1] * rows[1][axis] + down[2] * rows[2][axis] + down[3] * rows[3][axis];
            };
            Floats part[3], points[3] = {float(x0) + lane_numbers(), Floats(y), Floats(z)}, value = 0.0f;
            Ints cell[3], inside[3];
            for (int axis = 0; axis < 3; ++axis) {
                const Floats point = points[axis] + blend(shifts, axis), held = clamp(point, Floats(0.0f), Floats(sizes[axis] - 1));
                cell[axis] = lesser(convert<int>(held), Ints(greater(sizes[axis] - 2, 0))), inside[axis] = held == point;
                part[axis] = held - convert<float>(cell[axis]) + 0.0f * point;
            }
            const Ints at = (cell[2] * sizes[1] + cell[1]) * sizes[0] + cell[0];
            float* row = values + (z * sizes[1] + y) * sizes[0] + x0;
            if constexpr (MODE >= TO_FIELD) {
                if (count == N) value = load<N>(row);
                else __builtin_memcpy(&value, row, count * sizeof(float));
            }
            if constexpr (MODE == TO_VOLUME) {
                for (int i = 0; i < 4; ++i) {
                    const Floats share = value * (i % 2 ? part[1] : 1.0f - part[1]) * (i / 2 ? part[2] : 1.0f - part[2]);
                    const Ints plane = cell[2] + i / 2 * dz;
                    Pairs pairs;
                    pairs.odd = share * part[0], pairs.even = share - pairs.odd;
                    // Neighbours' pairs overlap, and a load that overlaps part of a recent store must wait for it.
#pragma unroll
                    for (int turn = 0; turn < N; ++turn) {
                        const int lane = 2 * turn % N + 2 * turn / N;
                        float* pair = volume + steps[i] + at[lane];
                        if (unsigned(plane[lane] - low) < unsigned(high - low))
                            store(pair, load<2>(pair) + Vec<float, 2>{pairs[2 * lane], pairs[2 * lane + 1]});
                    }
                }
                continue;
            }
            Floats edges[4], rises[4];
            for (int i = 0; i < 4; ++i) {
                const Pairs pairs = gather_pairs(volume + steps[i], at);
                rises[i] = pairs.odd - pairs.even, edges[i] = pairs.even + part[0] * rises[i];
            }
            const auto lerp = [&](Floats a, Floats b, int axis) { return a + part[axis] * (b - a); };
            const Floats near = lerp(edges[0], edges[1], 1), far = lerp(edges[2], edges[3], 1);
            const Floats slopes[3] = {lerp(lerp(rises[0], rises[1], 1), lerp(rises[2], rises[3], 1), 2),
                                      lerp(edges[1] - edges[0], edges[3] - edges[2], 2), far - near};
            if constexpr (MODE == SAMPLE) value = lerp(near, far, 2);
            for (int axis = 0; axis < 3; ++axis) {
                const Floats slope = slopes[axis] * (inside[axis] ? Floats(1.0f) : Floats(0.0f));
                if constexpr (MODE == TANGENT) value += slope * blend(sums, axis);
                for (int j = 0; j < 4 && MODE == TO_FIELD; ++j) sums[j][axis] += down[j] * (value * slope);
            }
            if constexpr (MODE < TO_FIELD) {
                if (count == N) store(row, value);
                else __builtin_memcpy(row, &value, count * sizeof(float));
            }
        }
        if constexpr (MODE == TO_FIELD)
            for_controls([&](int j, int axis, int at, Floats weights) { others[at] += add_lanes<N>(weights * sums[j][axis]); });
    }
};

// A job is a plane of voxels. To sum into the volume it is a share of the planes, to which it adds from all the
// rows that may reach them: every voxel then gets its terms in one order, whatever the shares.
template <class Lattice>
inline void run(const wp::array_t<wp::int64>& ticket, const Lattice lattice, const float* planes, float* others,
                float* volume, float* values) {
    const wp::vec3i sizes = lattice.sizes;
    const int* firsts = lattice.firsts.data + sizes[0];
    const int jobs = MODE == TO_VOLUME ? ticket.data[1] : sizes[2], stride = lattice.controls[0];
    for (i64 job; (job = take_job(ticket)) < jobs;) {
        const int low = job * sizes[2] / jobs, high = (job + 1) * sizes[2] / jobs;
        for (int z = MODE == TO_VOLUME ? 0 : low; z < (MODE == TO_VOLUME ? sizes[2] : high); ++z)
            for (int y0 = 0, y1 = 0; y0 < sizes[1]; y0 = y1) {
                while (y1 < sizes[1] && firsts[y1] == firsts[y0]) ++y1;
                if constexpr (MODE == TO_VOLUME) {
                    // A spline lies between its extreme coefficients.
                    const float* lifts = planes + 3 * (z * lattice.controls[1] + firsts[y0]) * stride + 2;
                    float least = lifts[0], most = lifts[0];
                    for (int i = 1; i < 4 * stride; ++i) least = lesser(least, lifts[3 * i]), most = greater(most, lifts[3 * i]);
                    if ((high < sizes[2] && z + least > high + 1) || (low > 0 && z + most < low - 2)) continue;
                }
                for (int x0 = 0; x0 < sizes[0]; x0 += N)
                    Tile<Lattice>{lattice, x0, y0, y1, z}.run(planes, others, volume, values, low, high);
            }
    }
}

}  // namespace dpt::deform
