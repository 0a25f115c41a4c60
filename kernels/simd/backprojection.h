// The voxel-driven back projector. A job is a bundle of voxel lines, summed over all views in a buffer
// that stays in cache, so the volume is read and written once and no two threads share a voxel.
// Voxels and pixels keep the numbers that they have in the whole grid and the whole image, and every way to
// fetch a voxel's pixels does the same arithmetic, so a voxel gets the same bits in any slab.
// `Layout` is backprojection.py's struct. Images are stored column by column.

namespace dpt::back {

constexpr int RUN = 256;  // voxels along a line
constexpr int WIDE = 32;  // lines side by side in memory
constexpr int DEEP = 8;
constexpr int MOST_ROWS = 4 * N;  // that are loaded for a vector of voxels; more are gathered
constexpr int MOST_CELLS = 4;  // spaces between columns, likewise
constexpr float ROUNDING = 0.01f;  // a bound, in pixels, on the rounding of a place in an image

DPT_INLINE Floats fraction(Floats x) {
#if defined(__AVX512DQ__)
    return __builtin_ia32_reduceps512_mask(x, 9, x, -1, 4);  // rounding down, in one instruction
#else
    return x - floor(x);
#endif
}

// One lane of a vector in memory. Indexing the vector would load all of it, and spill it again.
template <class T> DPT_INLINE T lane_of(const Vec<T, N>& vector, int lane) { return reinterpret_cast<const T*>(&vector)[lane]; }

// ROWS values in whole registers. About a row a voxel is the usual case, and takes a vector and a half.
template <int ROWS> DPT_INLINE auto load_window(const float* values) {
    if constexpr (ROWS == 3 * N / 2) {
        Pairs window = 0.0f;
        window.lo = load<N>(values), window.hi.lo = load<N / 2>(values + N);
        return window;
    } else return load<ROWS>(values);
}

// values[offset], for values that are in registers: permutations in place of a gather.
template <class Values> DPT_INLINE Floats pick(Values values, Ints offset) {
    constexpr int SIZE = sizeof values / sizeof(float);
#if defined(__AVX512F__)
    if constexpr (SIZE == 2 * N) return __builtin_ia32_vpermi2varps512(values.lo, offset, values.hi);
    else if constexpr (SIZE == N) return __builtin_ia32_permvarsf512(values, offset);
#elif defined(__AVX2__)
    if constexpr (SIZE == N) return __builtin_ia32_permvarsf256(values, offset);
#else
    if constexpr (SIZE == N) return __builtin_shufflevector(values, offset);
#endif
    else return (offset & SIZE / 2) != 0 ? pick(values.hi, offset) : pick(values.lo, offset);
}

// The four columns of a view's table of weights round a ray's column and depth, and the share of each.
struct Nodes {
    Ints first;
    Floats shares[4];
    int steps[4];

    Nodes() = default;
    template <class Layout> DPT_INLINE Nodes(const Layout& layout, Floats column, Floats depth) {
        const int depths = layout.nodes[0], columns = layout.nodes[1];
        const Floats d = clamp((depth - layout.nearest) * layout.node_scales[0], Floats(0.0f), Floats(depths - 1));
        const Floats c = clamp(column * layout.node_scales[1], Floats(0.0f), Floats(columns - 1));
        const Ints near = lesser(convert<int>(d), Ints(greater(depths - 2, 0)));
        const Ints left = lesser(convert<int>(c), Ints(columns - 2));
        const Floats far = d - convert<float>(near), right = c - convert<float>(left);
        first = (near * columns + left) * layout.rows;
        for (int i = 0; i < 4; ++i) {
            shares[i] = (i / 2 ? far : 1.0f - far) * (i % 2 ? right : 1.0f - right);
            steps[i] = (i / 2 * (depths > 1) * columns + i % 2) * layout.rows;
        }
    }

    // The weights of one lane's ray, at the rows that `fetch` takes from a column.
    template <class Fetch> DPT_INLINE auto weigh(const float* table, int lane, Fetch fetch) const {
        table += lane_of(first, lane);
        auto sum = lane_of(shares[0], lane) * fetch(table);
        for (int i = 1; i < 4; ++i) sum += lane_of(shares[i], lane) * fetch(table + steps[i]);
        return sum;
    }

    // Each lane's weights at its own row and the next.
    DPT_INLINE Pairs weigh_pairs(const float* table, Ints row) const {
        Pairs sum = 0.0f, share;
        for (int i = 0; i < 4; ++i) {
            share.even = share.odd = shares[i];
            sum += share * gather_pairs(table + steps[i], first + row);
        }
        return sum;
    }
};

// One line of voxels under N views, a view in each lane. Finding these for all the views at once leaves the
// loops over voxels nothing to wait for.
struct Shadows {
    Floats start[3], step[3];  // (column * depth, row * depth, depth) at voxel 0, and its change per voxel
    Ints begin, end;  // the vectors of voxels that get anything
    Ints rows, cells;  // the most rows, and spaces between columns, under one vector; MOST + 1 to gather
    Ints top[RUN / N], left[RUN / N], corner[RUN / N];  // the first pixel under each vector, and its index
    // An upright line keeps to one depth and one pair of columns. It gets scale * (nearer + ratio * further).
    Floats first_row, row_step, scale, ratio;
    Ints nearer, further;
    Nodes nodes;
};

// `views` counts each lane's view and those after it. No window may reach past the last.
template <class Layout>
DPT_INLINE void find_shadows(Shadows& s, const Layout& layout, int first_voxel, int vectors, Ints views) {
    const Floats top = layout.first_row, bottom = top + float(layout.rows - 1);
    const Floats left = layout.first_column, right = left + float(layout.columns - 1);
    Ints unfit = 0, last_corner = views * layout.columns * layout.rows - MOST_ROWS;
    Floats columns[2], rows[2];
    const Floats inverse = s.start[2] > 0.0f ? 1.0f / s.start[2] : Floats(0.0f);
    s.first_row = s.start[1] * inverse, s.row_step = s.step[1] * inverse;
    const auto place_before = [&](int vector, Floats& column, Floats& row) {
        const float k = first_voxel + vector * N - 0.5f;
        if constexpr (UPRIGHT) return void(row = s.first_row + k * s.row_step);
        const Floats depth = s.start[2] + k * s.step[2], inverse = 1.0f / depth;
        column = (s.start[0] + k * s.step[0]) * inverse, row = (s.start[1] + k * s.step[1]) * inverse;
        unfit |= ~(depth > 0.0f);
    };
    s.begin = WEIGHTED ? vectors : 0, s.end = WEIGHTED ? 0 : vectors, s.rows = s.cells = 0;
    place_before(0, columns[0], rows[0]);
    if constexpr (WEIGHTED) {
        place_before(vectors, columns[1], rows[1]);
        if (!any(unfit | ((greater(rows[0], rows[1]) > top) & (lesser(rows[0], rows[1]) < bottom)))) return;
    }
    if constexpr (UPRIGHT) {
        const Floats column = clamp(s.start[0] * inverse, left, right);
        const Ints c = lesser(convert<int>(column), Ints(layout.columns - 2));
        const Floats past = column - convert<float>(c), most = greater(past, 1.0f - past);
        s.nearer = (past > 0.5f ? c + 1 : c) * layout.rows, s.further = (past > 0.5f ? c : c + 1) * layout.rows;
        s.scale = most * inverse * inverse, s.ratio = (1.0f - most) / most;
        last_corner -= (c + 1) * layout.rows;
        if constexpr (WEIGHTED) {
            s.nodes = Nodes(layout, column, s.start[2]);
            const Ints weights = views * layout.nodes[0] * layout.nodes[1] * layout.rows - MOST_ROWS;
            last_corner = lesser(last_corner, weights - s.nodes.first - s.nodes.steps[3]);
        }
    } else {
        last_corner -= MOST_CELLS * layout.rows;
    }
    for (int i = 0; i < vectors; ++i, columns[0] = columns[1], rows[0] = rows[1]) {
        place_before(i + 1, columns[1], rows[1]);
        const Floats low = lesser(rows[0], rows[1]) - ROUNDING, high = greater(rows[0], rows[1]) + ROUNDING;
        s.top[i] = convert<int>(clamp(low, top, bottom)), s.corner[i] = s.top[i] - layout.first_row;
        s.rows = greater(s.rows, convert<int>(clamp(high, top, bottom)) + 2 - s.top[i]);
        if constexpr (!UPRIGHT) {
            s.left[i] = convert<int>(clamp(lesser(columns[0], columns[1]) - ROUNDING, left, right));
            const Ints last = convert<int>(clamp(greater(columns[0], columns[1]) + ROUNDING, left, right));
            s.cells = greater(s.cells, last + 1 - s.left[i]);
            s.corner[i] += (s.left[i] - layout.first_column) * layout.rows;
        }
        unfit |= s.corner[i] > last_corner;
        if constexpr (WEIGHTED) {
            const Ints seen = (high > top) & (low < bottom);
            s.begin = seen ? lesser(s.begin, Ints(i)) : s.begin, s.end = seen ? Ints(i + 1) : s.end;
        }
    }
    s.rows = unfit ? Ints(MOST_ROWS + 1) : s.rows;
    if constexpr (!UPRIGHT) s.begin = unfit ? Ints(0) : s.begin, s.end = unfit ? Ints(vectors) : s.end;
}

// One view's image and weights, and one line's sums and the numbers of its voxels.
template <class Layout> struct Pass {
    const Layout& layout;
    const Shadows& s;
    int view;
    const float *image, *table;
    const Floats* k;
    Floats* sums;

    template <class T> DPT_INLINE T own(const Vec<T, N>& lanes) const { return lane_of(lanes, view); }

    // For a line along the detector's columns. A window holds ROWS pixels; with none, they are gathered.
    template <int ROWS> DPT_INLINE void add_upright() const {
        const int first_row = layout.first_row, last_row = first_row + layout.rows - 1;
        const float *nearer = image + own(s.nearer), *further = image + own(s.further);
        const float first = own(s.first_row), step = own(s.row_step), scale = own(s.scale), ratio = own(s.ratio);
        const auto blend = [&](auto fetch) {
            const auto values = fetch(nearer) + ratio * fetch(further);
            if constexpr (WEIGHTED) return values * s.nodes.weigh(table, view, fetch);
            else return values;
        };
        // region book:upright-line
#pragma unroll 2
        for (int i = own(s.begin), end = own(s.end); i < end; ++i) {
            const Floats row = clamp(first + k[i] * step, Floats(first_row), Floats(last_row));
            Floats above, below, down = fraction(row);
            if constexpr (ROWS > 0) {
                const auto window = blend([&](const float* column) { return load_window<ROWS>(column + own(s.corner[i])); });
                const Ints offset = convert<int>(row) - own(s.top[i]);
                above = pick(window, offset), below = pick(window, offset + 1);
            } else {
                const Ints r = lesser(convert<int>(row), Ints(last_row - 1));
                const Pairs pairs = blend([&](const float* column) { return gather_pairs(column, r - first_row); });
                above = pairs.even, below = pairs.odd, down = row - convert<float>(r);
            }
            sums[i] += scale * (above + down * (below - above));
        }
        // endregion book:upright-line
    }

    // pixels[aside * rows + offset], for `aside` under CELLS and `offset` under ROWS.
    template <int ROWS, int CELLS> DPT_INLINE Floats pick_aside(const float* pixels, Ints aside, Ints offset) const {
        if constexpr (CELLS == 1) return pick(load_window<ROWS>(pixels), offset);
        else return (aside & CELLS / 2) != 0 ? pick_aside<ROWS, CELLS / 2>(pixels + CELLS / 2 * layout.rows, aside, offset)
                                             : pick_aside<ROWS, CELLS / 2>(pixels, aside, offset);
    }

    // For any line: every voxel has its own column and depth. Under a detector that is slightly turned, as most
    // are, a vector of voxels still lies on a few columns.
    template <int ROWS, int CELLS> DPT_INLINE void add_oblique() const {
        const int first_row = layout.first_row, last_row = first_row + layout.rows - 1, rows = layout.rows;
        const int first_column = layout.first_column, last_column = first_column + layout.columns - 1;
        float start[3], step[3];
        for (int part = 0; part < 3; ++part) start[part] = own(s.start[part]), step[part] = own(s.step[part]);
#pragma nounroll
        for (int i = own(s.begin), end = own(s.end); i < end; ++i) {
            const Floats depth = start[2] + k[i] * step[2];
            const Floats inverse = ROWS ? 1.0f / depth : depth > 0.0f ? 1.0f / depth : Floats(0.0f);
            const Floats column = clamp((start[0] + k[i] * step[0]) * inverse, Floats(first_column), Floats(last_column));
            const Floats row = clamp((start[1] + k[i] * step[1]) * inverse, Floats(first_row), Floats(last_row));
            Floats right = fraction(column), down = fraction(row), square[2][2];
            Ints c = convert<int>(column), r = convert<int>(row);
            if constexpr (ROWS > 0) {
                for (int j = 0; j < 4; ++j)
                    square[j / 2][j % 2] = pick_aside<ROWS, CELLS>(image + own(s.corner[i]) + j / 2 * rows,
                                                                      c - own(s.left[i]), r - own(s.top[i]) + j % 2);
            } else {
                c = lesser(c, Ints(last_column - 1)), r = lesser(r, Ints(last_row - 1));
                right = column - convert<float>(c), down = row - convert<float>(r);
                for (int side = 0; side < 2; ++side) {
                    const Pairs pairs = gather_pairs(image + side * rows, (c - first_column) * rows + r - first_row);
                    square[side][0] = pairs.even, square[side][1] = pairs.odd;
                }
            }
            Floats above = square[0][0] + right * (square[1][0] - square[0][0]);
            Floats below = square[0][1] + right * (square[1][1] - square[0][1]);
            if constexpr (WEIGHTED) {
                const Pairs weights = Nodes(layout, column, depth).weigh_pairs(table, r - first_row);
                above *= weights.even, below *= weights.odd;
            }
            sums[i] += inverse * inverse * (above + down * (below - above));
        }
    }

    // Takes the smallest window that holds the line's pixels.
    template <int ROWS = (UPRIGHT || !WEIGHTED) * N> DPT_INLINE void add() const {
        if constexpr (ROWS > 0)
            if (own(s.rows) > ROWS) return add<(ROWS < 2 * N ? ROWS + N / 2 : ROWS < MOST_ROWS ? 2 * ROWS : 0)>();
        if constexpr (UPRIGHT) return add_upright<ROWS>();
        else if constexpr (ROWS == 0) return add_oblique<0, 0>();
        else if (own(s.cells) <= 2) return add_oblique<ROWS, 2>();
        else if (own(s.cells) <= MOST_CELLS && ROWS < MOST_ROWS) return add_oblique<ROWS, MOST_CELLS>();
        else return add<0>();
    }
};

constexpr int PITCH = RUN + N;  // the spare vector keeps the lines out of one cache set

// Adds up to N sums of each of up to N lines to the volume. A whole square is turned in registers.
DPT_INLINE void add_square(const float* sums, int count, int lines, float* voxels, i64 along, i64 across) {
    if (across != 1 || count < N || lines < N) {
        for (int line = 0; line < lesser(N, lines); ++line)
            for (int i = 0; i < lesser(N, count); ++i) voxels[i * along + line * across] += sums[line * PITCH + i];
        return;
    }
    Floats square[N], turned[N];
    for (int line = 0; line < N; ++line) square[line] = load<N>(sums + line * PITCH);
#pragma unroll
    for (int pass = 1; pass < N; pass *= 2) {
        for (int i = 0; i < N / 2; ++i) {
            Pairs both;
            both.lo = square[2 * i], both.hi = square[2 * i + 1];
            turned[i] = both.even, turned[i + N / 2] = both.odd;
        }
        for (int i = 0; i < N; ++i) square[i] = turned[i];
    }
    for (int i = 0; i < N; ++i) store(voxels + i * along, load<N>(voxels + i * along) + square[i]);
}

template <class Layout>
inline void add_views(const wp::array_t<wp::int64>& ticket, const float* images, const float* weights,
                      const float* matrices, int views, const Layout layout, float* volume) {
    const i64 pixels = layout.columns * layout.rows, nodes = layout.nodes[0] * layout.nodes[1] * layout.rows;
    const wp::vec3i sizes = layout.sizes, strides = layout.strides, first = layout.first_voxel;
    alignas(64) float sums[DEEP][WIDE][PITCH];
    const i64 across = (sizes[1] + WIDE - 1) / WIDE, layers = (sizes[2] + DEEP - 1) / DEEP;
    const i64 jobs = across * layers * ((sizes[0] + RUN - 1) / RUN);
    for (i64 job; (job = take_job(ticket)) < jobs;) {
        const int k0 = job / (across * layers) * RUN, a0 = job % across * WIDE, b0 = job / across % layers * DEEP;
        const int count = lesser(RUN, sizes[0] - k0), vectors = (count + N - 1) / N;
        const int wide = lesser(WIDE, sizes[1] - a0), deep = lesser(DEEP, sizes[2] - b0);
        for (int b = 0; b < deep; ++b)
            for (int a = 0; a < wide; ++a)
                for (int i = 0; i < vectors; ++i) store(sums[b][a] + i * N, Floats(0.0f));

        Floats k[RUN / N];
        for (int i = 0; i < vectors; ++i) k[i] = float(first[0] + k0 + i * N) + lane_numbers();

        bool is_seen = false;
        for (int group = 0; group < views; group += N) {
            const Ints numbers = lesser(group + convert<int>(lane_numbers()), Ints(views - 1));
            Floats m[12];
            for (int i = 0; i < 12; ++i)
                for (int lane = 0; lane < N; ++lane) m[i][lane] = matrices[12 * i64(numbers[lane]) + i];
            for (int b = 0; b < deep; ++b)
                for (int a = 0; a < wide; ++a) {
                    const wp::vec2f place = wp::mul(layout.field, wp::vec3f(first[1] + a0 + a, first[2] + b0 + b, 1));
                    if (wp::dot(place, place) > 1.0f) continue;
                    Shadows s;
                    for (int i = 0; i < 3; ++i) {
                        s.start[i] = m[4 * i + 3] + m[4 * i + 1] * float(first[1] + a0 + a) + m[4 * i + 2] * float(first[2] + b0 + b);
                        s.step[i] = m[4 * i];
                    }
                    find_shadows(s, layout, first[0] + k0, vectors, views - numbers);
                    if (WEIGHTED && !any(s.begin < s.end)) continue;
                    is_seen = true;
                    for (int view = group; view < lesser(group + N, views); ++view)
                        Pass<Layout>{layout, s, view - group, images + view * pixels, weights + view * nodes, k,
                                     reinterpret_cast<Floats*>(sums[b][a])}.add();
                }
        }
        float* corner = volume + i64(k0) * strides[0] + i64(a0) * strides[1] + i64(b0) * strides[2];
        for (int i = 0; i < count && is_seen; i += N)
            for (int b = 0; b < deep; ++b)
                for (int a = 0; a < wide; a += N) {
                    float* voxels = corner + i64(i) * strides[0] + i64(a) * strides[1] + i64(b) * strides[2];
                    add_square(sums[b][a] + i, count - i, wide - a, voxels, strides[0], strides[1]);
                }
    }
}

}  // namespace dpt::back
