// The transpose of backprojection.h. A job is a group of views, so no two threads share a pixel, and every
// pixel sums its voxels in one order. Bundles of voxel lines are copied to a buffer that the group shares.

namespace dpt::back {

// Zeros round each line of the buffer, for the rows of a vector that lie past the line's shadow.
constexpr int MARGIN = 6 * N;
// With fewer rows per voxel than this, a line is not worth treating as upright.
constexpr float SHALLOWEST = 0.1f;
// Each group of views passes once over the volume. Larger groups would leave threads idle at the end.
constexpr int MOST_IN_GROUP = 32;

constexpr int VIEW_GROUP = 8;  // views whose columns under a bundle fit in the second-level cache
constexpr int LAYERS = 8;  // of lines in a bundle
// The most voxels between one row and the next for which a vector of rows stays in its windows.
template <int WINDOWS> constexpr float STEEPEST = (WINDOWS * N - 1.01f) / (N - 1);

// (column * depth, row * depth, depth) at voxel 0 of the line (wide, deep), and its change from voxel to voxel.
struct Line {
    float start[3], step[3], first_voxel, wide, deep;

    DPT_INLINE Line(const float* m, int first, int wide, int deep) : first_voxel(first), wide(wide), deep(deep) {
        for (int i = 0; i < 3; ++i, m += 4) start[i] = m[3] + m[1] * wide + m[2] * deep, step[i] = m[0];
    }
};

// Stored column by column.
struct Canvas {
    float* values;
    const float* bounds;
    int columns, rows;
};

// Any line under any view. The shares are found a vector at a time, and added a pair of rows at a time.
template <class Layout>
DPT_INLINE void splat_oblique(const float* voxels, int count, const Canvas& image, const Line& line, const Layout& layout) {
    using Pair = Vec<float, 2>;
    Floats k = line.first_voxel + lane_numbers();
    for (int i = 0; i < count; i += N, k += float(N)) {
        const Floats inverse = 1.0f / (line.start[2] + k * line.step[2]);
        const Floats column = (line.start[0] + k * line.step[0]) * inverse;
        const Floats row = (line.start[1] + k * line.step[1]) * inverse;
        const Ints seen = (inverse > 0.0f) & (column > 0.0f) & (column < float(image.columns - 1)) & (row > 0.0f) &
                          (row < float(image.rows - 1));
        if (!any(seen)) continue;
        const Ints c = convert<int>(seen ? column : Floats(0.0f)), r = convert<int>(seen ? row : Floats(0.0f));
        Floats scale = inverse * inverse;
        if constexpr (WEIGHTED)
            scale = Trapezoid(layout, image.bounds, k, line.wide, line.deep, seen ? column : Floats(0.0f), 1.0f / inverse, scale).at(k);
        const Floats value = load<N>(voxels + i) * scale;
        const Floats right = value * (column - convert<float>(c)), left = value - right;
        const Floats down = row - convert<float>(r);
        // Voxels that are not seen go to the corner, and put nothing but zeros there.
        Pairs on_left, on_right;
        on_left.odd = seen ? left * down : Floats(0.0f);
        on_left.even = seen ? left - on_left.odd : Floats(0.0f);
        on_right.odd = seen ? right * down : Floats(0.0f);
        on_right.even = seen ? right - on_right.odd : Floats(0.0f);
        const Ints at = c * image.rows + r;
        for (int lane = 0; lane < N; ++lane) {
            float *near = image.values + unsigned(at[lane]), *far = near + image.rows;
            store(near, load<2>(near) + Pair{on_left[2 * lane], on_left[2 * lane + 1]});
            store(far, load<2>(far) + Pair{on_right[2 * lane], on_right[2 * lane + 1]});
        }
    }
}

// An upright line's voxel k lies at row first + k * step, between the columns `left` and `left + rows`.
struct Shadow {
    float first, step, left_share, right_share;
    float* left;
    int low, high, rows;
    Trapezoid weights;
    float first_voxel;
};

// Each row gathers the voxels that lie within one row of it, so a whole vector of rows is added at once.
// WINDOWS vectors of voxels are loaded, or with 0 they are gathered. LOWEST is the lane with the lowest voxel.
template <int WINDOWS, int LOWEST> DPT_INLINE void gather_rows(const float* voxels, int count, const Shadow& s) {
    const float per_row = 1.0f / s.step, reach = abs(per_row);
    const int taps = int(2.0f * reach) + 1;
    for (int next = s.low; next <= s.high; next += N) {
        const int top = lesser(next, s.rows - N);
        const Floats from_first = float(top) - s.first + lane_numbers();
        const Floats k = floor(from_first * per_row - reach) + 1.0f;
        const Ints index = convert<int>(k), offset = index - index[LOWEST];
        Floats distance = k * s.step - from_first, sum = 0.0f;
        for (int tap = 0; tap < taps; ++tap, distance += s.step) {
            Floats values;
            if constexpr (WINDOWS > 0) {
                values = pick(load<WINDOWS * N>(voxels + index[LOWEST] + tap), offset);
            } else {
                const Ints inside = clamp(index + tap, Ints(-1), Ints(count));
                for (int lane = 0; lane < N; ++lane) values[lane] = voxels[inside[lane]];
            }
            if constexpr (WEIGHTED) values *= s.weights.at(k + (s.first_voxel + tap));
            sum += values * greater(1.0f - abs(distance), Floats(0.0f));
        }
        // The last vector of a column is moved up to fit, and its first rows have been added already.
        if (top < next) sum = lane_numbers() < float(next - top) ? Floats(0.0f) : sum;
        float *near = s.left + top, *far = near + s.rows;
        store(near, load<N>(near) + s.left_share * sum);
        store(far, load<N>(far) + s.right_share * sum);
    }
}

// A line along the detector's columns has one column and one depth. Returns false if it cannot be served.
template <class Layout>
DPT_INLINE bool splat_upright(const float* voxels, int count, const Canvas& image, const Line& line, const Layout& layout) {
    if (!(line.start[2] > 0.0f)) return true;
    const float inverse = 1.0f / line.start[2], column = line.start[0] * inverse;
    if (!(column > 0.0f && column < float(image.columns - 1))) return true;
    Shadow s;
    s.step = line.step[1] * inverse;
    s.first = line.start[1] * inverse + line.first_voxel * s.step;
    if (!(abs(s.step) >= SHALLOWEST && abs(s.step) <= N && abs(s.first) < 1e5f)) return false;

    const float last = s.first + (count - 1) * s.step;
    s.low = int(greater(lesser(s.first, last), 0.0f));
    s.high = int(floor(lesser(greater(s.first, last) + 1.0f, float(image.rows - 1))));
    s.rows = image.rows;
    s.left = image.values + int(column) * image.rows;
    s.right_share = (column - int(column)) * inverse * inverse;
    s.left_share = inverse * inverse - s.right_share;
    if constexpr (WEIGHTED) s.weights = Trapezoid(layout, image.bounds, 0.0f, line.wide, line.deep, column, line.start[2], 1.0f);
    s.first_voxel = line.first_voxel;
    const float voxels_per_row = 1.0f / abs(s.step);
    if (voxels_per_row <= STEEPEST<1>) {
        if (s.step > 0.0f) gather_rows<1, 0>(voxels, count, s);
        else gather_rows<1, N - 1>(voxels, count, s);
    } else if (voxels_per_row <= STEEPEST<2>) {
        if (s.step > 0.0f) gather_rows<2, 0>(voxels, count, s);
        else gather_rows<2, N - 1>(voxels, count, s);
    } else {
        gather_rows<0, 0>(voxels, count, s);
    }
    return true;
}

DPT_INLINE void clear_border(const Canvas& image) {
    float* last_column = image.values + (image.columns - 1) * image.rows;
    for (int r = 0; r < image.rows; ++r) image.values[r] = last_column[r] = 0.0f;
    for (float* top = image.values; top < last_column; top += image.rows) top[0] = top[image.rows - 1] = 0.0f;
}

// The images start as zeros. `layout` is backprojection.py's struct, for the whole grid and whole images.
template <class Layout>
inline void splat_views(const wp::array_t<wp::int64>& ticket, const float* volume, const float* bounds,
                        const float* matrices, int views, const Layout layout, float* images) {
    const int columns = layout.columns, rows = layout.rows;
    const wp::vec3i sizes = layout.sizes, strides = layout.strides, first = layout.first_voxel;
    const int threads = ticket.data[1], rounds = (views - 1) / (threads * MOST_IN_GROUP) + 1;
    const int group = (views - 1) / (threads * rounds) + 1;
    // A line's margin also serves the end of the line before it.
    constexpr int SPAN = MARGIN + RUN;
    alignas(64) float buffer[LAYERS * WIDE * SPAN + MARGIN] = {};
    const auto line_at = [&](int b, int a) { return buffer + (b * WIDE + a) * SPAN + MARGIN; };
    const auto canvas = [&](i64 view) { return Canvas{images + view * rows * columns, bounds + 4 * view * layout.nodes, columns, rows}; };

    for (i64 job; (job = take_job(ticket)) < (views + group - 1) / group;) {
        const int begin = job * group, end = lesser(begin + group, views);
        for (int k0 = 0; k0 < sizes[0]; k0 += RUN) {
            const int count = lesser(RUN, sizes[0] - k0);
            for (int i = 0; i < LAYERS * WIDE; ++i)
                for (int k = count; k < RUN; ++k) line_at(0, i)[k] = 0.0f;
            for (int b0 = 0; b0 < sizes[2]; b0 += LAYERS)
                for (int a0 = 0; a0 < sizes[1]; a0 += WIDE) {
                    const int wide = lesser(WIDE, sizes[1] - a0), deep = lesser(LAYERS, sizes[2] - b0);
                    const float* corner = volume + i64(k0) * strides[0] + i64(a0) * strides[1] + i64(b0) * strides[2];
                    for (int k = 0; k < count; ++k)
                        for (int b = 0; b < deep; ++b)
                            for (int a = 0; a < wide; ++a)
                                line_at(b, a)[k] = corner[k * strides[0] + a * strides[1] + b * strides[2]];

                    // Views are the inner loop, so that a line seldom waits for the sums of the one before.
                    for (int some = begin; some < end; some += VIEW_GROUP)
                        for (int b = 0; b < deep; ++b)
                            for (int a = 0; a < wide; ++a)
                                for (int view = some; view < lesser(some + VIEW_GROUP, end); ++view) {
                                    const Line line(matrices + 12 * i64(view), first[0] + k0, first[1] + a0 + a, first[2] + b0 + b);
                                    const float* voxels = line_at(b, a);
                                    if (!(UPRIGHT && rows >= N && splat_upright(voxels, count, canvas(view), line, layout)))
                                        splat_oblique(voxels, count, canvas(view), line, layout);
                                }
                }
        }
        for (int view = begin; view < end; ++view) clear_border(canvas(view));
    }
}

}  // namespace dpt::back
