// The voxel-driven back projector. A job is a bundle of voxel lines, summed over all views in a buffer
// that stays in cache, so the volume is read and written once and no two threads share a voxel.
// Voxels and rows keep the numbers that they have in the whole grid and the whole image, so a voxel gets
// the same bits in any slab.

namespace dpt::back {

constexpr int N = LANES<float>;
using Floats = Vec<float>;
using Ints = Vec<int>;

constexpr int RUN = 256;  // voxels along a line
constexpr int WIDE = 16;  // lines side by side in memory: one cache line of the volume
constexpr int DEEP = 8;
constexpr int PREFETCHED = 6;  // planes ahead, as a bundle is added to the volume
constexpr int VIEW_GROUP = 8;  // views whose columns under a bundle fit in the second-level cache

// Stored column by column, so that the rows under an upright line of voxels are adjacent.
struct Image {
    const float* values;
    int columns, rows, first_row;
};

// (column * depth, row * depth, depth) at voxel 0 of a line, and its change from voxel to voxel.
struct Line {
    float start[3], step[3];
    float first_voxel, direction;  // the voxels are taken from the first, upward (1) or downward (-1)
};

// The line (wide, deep) of the whole grid under one view's matrix.
DPT_INLINE Line cast_line(const double* m, int wide, int deep, float first_voxel, float direction) {
    Line line{{}, {}, first_voxel, direction};
    for (int i = 0; i < 3; ++i, m += 4) line.start[i] = m[1] * wide + m[2] * deep + m[3], line.step[i] = m[0];
    return line;
}

DPT_INLINE Floats lane_numbers() {
    Floats numbers;
    for (int lane = 0; lane < N; ++lane) numbers[lane] = lane;
    return numbers;
}

// Interpolates between values[at] and values[at + 1], which are loaded as one word.
DPT_INLINE Floats between_neighbours(const float* values, Ints at, Floats fraction) {
    Vec<u64, N> pairs;
    for (int lane = 0; lane < N; ++lane) {
        u64 pair;
        __builtin_memcpy(&pair, values + unsigned(at[lane]), sizeof pair);
        pairs[lane] = pair;
    }
    const auto both = __builtin_bit_cast(Vec<float, 2 * N>, pairs);
    return both.even + fraction * (both.odd - both.even);
}

// values[offset] for offsets under WINDOWS * N: a load and a permutation in place of a gather.
template <int WINDOWS> DPT_INLINE Floats pick(const float* values, Ints offset) {
    const Floats near = __builtin_shufflevector(load<N>(values), offset);
    if constexpr (WINDOWS == 1) return near;
    return offset < N ? near : __builtin_shufflevector(load<N>(values + N), offset);
}

// Interpolates between the rows `offset` and `offset + 1` of a column.
template <int WINDOWS> DPT_INLINE Floats between_rows(const float* column, Ints offset, Floats fraction) {
    const Floats above = pick<WINDOWS>(column, offset);
    return above + fraction * (pick<WINDOWS>(column + 1, offset) - above);
}

// Any line under any view: every voxel has its own column, row and depth. Under a detector that is
// slightly turned, as most are, a vector of voxels stays within three columns and WINDOWS vectors of rows, and
// permutations give the values that the gathers would. With no windows, it is not tried.
template <int WINDOWS> DPT_INLINE void add_in_windows(float* sums, int count, const Image& image, const Line& line) {
    const int last_window = (image.columns - 2) * image.rows - WINDOWS * N - 1;
    const int last_row = image.first_row + image.rows - 1;
    Floats k = line.first_voxel + line.direction * lane_numbers();
    for (int i = 0; i < count; i += N, k += line.direction * N) {
        const Floats depth = line.start[2] + k * line.step[2];
        const Floats inverse = depth > 0.0f ? 1.0f / depth : Floats(0.0f);
        const Floats column =
            clamp((line.start[0] + k * line.step[0]) * inverse, Floats(0.0f), Floats(image.columns - 1));
        const Floats row =
            clamp((line.start[1] + k * line.step[1]) * inverse, Floats(image.first_row), Floats(last_row));
        const Ints c = lesser(convert<int>(column), Ints(image.columns - 2));
        const Ints r = lesser(convert<int>(row), Ints(last_row - 1));
        const Floats down = row - convert<float>(r);
        const int first_column = lesser<int>(c[0], c[N - 1]), top = lesser<int>(r[0], r[N - 1]);
        const int window = first_column * image.rows + top - image.first_row;
        const Ints aside = c - first_column, offset = r - top;
        Floats left, right;
        if (WINDOWS && window <= last_window && !any(((aside & ~1) | (offset & -(WINDOWS * N))) != 0)) {
            const float* values = image.values + window;
            const Floats middle = between_rows<WINDOWS>(values + image.rows, offset, down);
            left = aside == 0 ? between_rows<WINDOWS>(values, offset, down) : middle;
            right = aside == 0 ? middle : between_rows<WINDOWS>(values + 2 * image.rows, offset, down);
        } else {
            const Ints at = c * image.rows + r - image.first_row;
            left = between_neighbours(image.values, at, down);
            right = between_neighbours(image.values + image.rows, at, down);
        }
        const Floats value = left + (column - convert<float>(c)) * (right - left);
        store(sums + i, load<N>(sums + i) + value * inverse * inverse);
    }
}

// The steps at voxel 0 only choose the fastest way, since all give the same values.
DPT_INLINE void add_oblique(float* sums, int count, const Image& image, const Line& line) {
    const float depth = line.start[2];
    const auto span = [&](int i) { return (N - 1) * abs(line.step[i] * depth - line.start[i] * line.step[2]); };
    const float columns = span(0), rows = span(1), pixel = depth * depth;
    if (!(columns < 1.5f * pixel && rows < (2 * N - 1) * pixel)) add_in_windows<0>(sums, count, image, line);
    else if (rows < (N - 1) * pixel) add_in_windows<1>(sums, count, image, line);
    else add_in_windows<2>(sums, count, image, line);
}

// An upright line under one view: voxel k lies at the row first + k * step, and `blend` holds the rows from
// `low` to `high`.
struct Rows {
    const float* blend;
    float first, step;
    int low, high;
};

// Writes the row under one lane of each vector of voxels. Knowing these ahead, the loops below need not wait
// for a vector's rows before they load.
DPT_INLINE void find_rows(int* out, int count, const Line& line, const Rows& rows, int lane) {
    for (int i = 0; i < count; i += N * N) {
        const Floats k = line.first_voxel + line.direction * (float(i + lane) + float(N) * lane_numbers());
        store(out + i / N, convert<int>(clamp(rows.first + k * rows.step, Floats(rows.low), Floats(rows.high))));
    }
}

// region book:upright-line
// Adds the blend at each voxel's row to `sums`. `lowest` holds each vector's lowest row.
template <int WINDOWS>
DPT_INLINE void resample(float* sums, int count, const Line& line, const Rows& rows, const int* lowest) {
    Floats k = line.first_voxel + line.direction * lane_numbers();
    const float stride = line.direction * N;
    for (int i = 0; i < count; i += N, k += stride, ++lowest) {
        const Floats row = clamp(rows.first + k * rows.step, Floats(rows.low), Floats(rows.high));
        const Ints r = convert<int>(row);
        const float* window = rows.blend + (*lowest - rows.low);
        const Floats above = pick<WINDOWS>(window, r - *lowest), below = pick<WINDOWS>(window + 1, r - *lowest);
        store(sums + i, load<N>(sums + i) + above + (row - convert<float>(r)) * (below - above));
    }
}
// endregion book:upright-line

// The most rows between one voxel and the next for which a vector of voxels stays in its windows.
template <int WINDOWS> constexpr float STEEPEST = (WINDOWS * N - 1.01f) / (N - 1);
constexpr int BLEND = int(STEEPEST<2> * RUN) + 6 * N;

// A line along the detector's columns has one column and one depth. Its two columns are blended once.
DPT_INLINE bool add_upright(float* sums, int count, const Image& image, const Line& line, float* blend) {
    if (!(line.start[2] > 0.0f)) return true;
    const float inverse = 1.0f / line.start[2];
    const float first = line.start[1] * inverse, step = line.step[1] * inverse;
    if (!(abs(step) <= STEEPEST<2> && abs(first) < 1e5f)) return false;

    const float column = clamp(line.start[0] * inverse, 0.0f, float(image.columns - 1));
    const int c = lesser(int(column), image.columns - 2);
    const float* left = image.values + c * image.rows;
    const float right_share = (column - c) * inverse * inverse, left_share = inverse * inverse - right_share;

    const int last_row = image.first_row + image.rows - 1, last_load = last_row + 1 - N;
    const float last_voxel = line.first_voxel + line.direction * (count - 1);
    const float from = first + line.first_voxel * step, to = first + last_voxel * step;
    const int low = lesser(int(clamp<float>(lesser(from, to), image.first_row, last_row)), last_load);
    const int high = lesser(int(clamp<float>(greater(from, to), image.first_row, last_row)) + 1, last_row);
    for (int next = low; next <= high; next += N) {
        const int r = lesser(next, last_load);
        const float* at = left + (r - image.first_row);
        store(blend + r - low, left_share * load<N>(at) + right_share * load<N>(at + image.rows));
    }

    const float rise = line.direction * step;
    const Rows rows{blend, first, step, low, high};
    alignas(64) int found[RUN / N];
    find_rows(found, count, line, rows, rise >= 0.0f ? 0 : N - 1);
    if (abs(rise) <= STEEPEST<1>) resample<1>(sums, count, line, rows, found);
    else resample<2>(sums, count, line, rows, found);
    return true;
}

// `layout` is backprojection.py's struct.
template <class Layout>
inline void add_views(const wp::array_t<wp::int64>& ticket, const float* images, const double* matrices,
                      int views, const Layout layout, float* volume) {
    const int columns = layout.columns, rows = layout.rows;
    const wp::vec3i sizes = layout.sizes, strides = layout.strides, first = layout.first_voxel;
    alignas(64) float sums[DEEP][WIDE][RUN + N];  // the spare vector keeps the lines out of one cache set
    alignas(64) float padded_blend[N + BLEND] = {};
    float* blend = padded_blend + N;
    // Lines run the way that the rows rise.
    const bool downward = matrices[4] < 0.0;
    const i64 across = (sizes[1] + WIDE - 1) / WIDE, layers = (sizes[2] + DEEP - 1) / DEEP;
    const i64 jobs = across * layers * ((sizes[0] + RUN - 1) / RUN);
    for (i64 job; (job = take_job(ticket)) < jobs;) {
        const int k0 = job / (across * layers) * RUN, a0 = job % across * WIDE, b0 = job / across % layers * DEEP;
        const int count = lesser(RUN, sizes[0] - k0), padded = (count + N - 1) / N * N;
        const int wide = lesser(WIDE, sizes[1] - a0), deep = lesser(DEEP, sizes[2] - b0);
        for (int b = 0; b < deep; ++b)
            for (int a = 0; a < wide; ++a)
                for (int i = 0; i < padded; i += N) store(sums[b][a] + i, Floats(0.0f));

        for (int group = 0; group < views; group += VIEW_GROUP)
            for (int b = 0; b < deep; ++b)
                for (int a = 0; a < wide; ++a)
                    for (int view = group; view < lesser(group + VIEW_GROUP, views); ++view) {
                        const Image image{images + i64(view) * columns * rows, columns, rows, layout.first_row};
                        const Line line = cast_line(matrices + 12 * i64(view), first[1] + a0 + a, first[2] + b0 + b,
                                                    first[0] + k0 + (downward ? count - 1 : 0), downward ? -1 : 1);
                        if (!(layout.upright && rows >= N && add_upright(sums[b][a], padded, image, line, blend)))
                            add_oblique(sums[b][a], padded, image, line);
                    }

        float* corner = volume + i64(k0) * strides[0] + i64(a0) * strides[1] + i64(b0) * strides[2];
        for (int b = 0; b < deep; ++b)
            for (int k = 0; k < count; ++k) {
                float* voxels = corner + i64(k) * strides[0] + i64(b) * strides[2];
                __builtin_prefetch(voxels + i64(PREFETCHED) * strides[0], 1);
                for (int a = 0; a < wide; ++a) voxels[a * strides[1]] += sums[b][a][downward ? count - 1 - k : k];
            }
    }
}

}  // namespace dpt::back
