// The voxel-driven back projector. A job is a bundle of voxel lines, summed over all views in a buffer
// that stays in cache, so the volume is read and written once and no two threads share a voxel.
// Voxels and pixels keep the numbers that they have in the whole grid and the whole image, and every way to
// fetch a voxel's pixels does the same arithmetic, so a voxel gets the same bits in any slab.
// `Layout` is backprojection.py's struct. Images are stored column by column.

namespace dpt::back {

constexpr int RUN = 256;  // voxels along a line
constexpr int WIDE = 16;  // lines side by side in memory
constexpr int DEEP = 16;
constexpr int GROUP = 8;  // views whose pixels under a bundle stay in the second-level cache, with the next group's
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

// The reference's window for each lane's ray, as a trapezoid along its line of voxels.
struct Trapezoid {
    Floats rising, falling, slope, top;

    Trapezoid() = default;
    // The rays pass through voxel `k` of the lines (wide, deep). `bounds` are the view's.
    template <class Layout> DPT_INLINE Trapezoid(const Layout& layout, const float* bounds, Floats k, Floats wide, Floats deep,
                                                 Floats column, Floats depth, Floats scale) {
        const auto& frame = layout.frame.data;
        const auto place = [&](int i) { return frame[i][3] + frame[i][1] * wide + frame[i][2] * deep; };
        const Floats x = place(0) + k * frame[0][0], y = place(1) + k * frame[1][0];
        const Ints node = 4 * convert<int>(column * layout.nodes_per_column + 0.5f);
        Vec<float, 4 * N> nodes;
        for (int lane = 0; lane < N; ++lane) store(reinterpret_cast<float*>(&nodes) + 4 * lane, load<4>(bounds + node[lane]));
        const Floats low = nodes.even.even * depth + nodes.odd.even, high = nodes.even.odd * depth + nodes.odd.odd;
        const Floats ramp = greater(layout.ramp[0] * sqrt(x * x + y * y) + layout.ramp[1], Floats(NARROWEST_RAMP));
        const Floats factor = scale * (layout.gain[0] * depth + layout.gain[1]) / ramp;
        rising = factor * (place(2) - low + 0.5f * ramp), falling = factor * (high - place(2) + 0.5f * ramp);
        slope = factor * frame[2][0], top = factor * lesser(high - low, ramp);
    }

    DPT_INLINE Trapezoid of(int lane) const {
        Trapezoid one;
        one.rising = lane_of(rising, lane), one.falling = lane_of(falling, lane);
        one.slope = lane_of(slope, lane), one.top = lane_of(top, lane);
        return one;
    }

    DPT_INLINE Floats at(Floats k) const {
        return greater(lesser(lesser(rising + k * slope, falling - k * slope), top), Floats(0.0f));
    }
};

// A patch of N lines of voxels under one view, a line in each lane. Finding where all the lines fall at once leaves
// the loops over voxels nothing to wait for.
template <class Layout> struct Patch {
    const Layout& layout;
    const Floats* k;  // the numbers of a line's voxels
    float* sums;  // the bundle's, of which each line's start at its place
    Ints places, wanted;
    Floats wide, deep;

    const float *image, *bounds;
    Floats start[3];  // (column * depth, row * depth, depth) at voxel 0
    float step[3];  // and its change per voxel
    Ints seen;  // the lines that get anything
    int begin, end;  // the vectors of voxels that do
    int rows, cells;  // the most rows, and spaces between columns, under one vector; MOST + 1 to gather
    Ints top[RUN / N], left[RUN / N], corner[RUN / N];  // the first pixel under each vector, and its index
    // An upright line keeps to one depth and one pair of columns. It gets scale * (nearer + ratio * further).
    Floats first_row, row_step, scale, ratio;
    Ints nearer, further;
    Trapezoid weights;  // if there is a window, they take the place of `scale`

    DPT_INLINE Patch(const Layout& layout, const Floats* k, float* sums) : layout(layout), k(k), sums(sums) {}

    // Returns whether any voxel gets anything. `views` counts this one and those after it; no load may reach past them.
    DPT_INLINE bool find_shadows(const float* matrix, int vectors, int views) {
        for (int i = 0; i < 3; ++i, matrix += 4) start[i] = matrix[3] + matrix[1] * wide + matrix[2] * deep, step[i] = matrix[0];
        const Floats highest = layout.first_row, lowest = highest + float(layout.rows - 1);
        const Floats leftmost = layout.first_column, rightmost = leftmost + float(layout.columns - 1);
        const float first_voxel = k[0][0];
        // Each line's voxels that get anything. Rounding must not narrow them, so `first` and `last` are widened below.
        Floats first = first_voxel, last = first_voxel + (vectors * N - 1);
        const auto require_positive = [&](Floats offset, Floats slope) {
            const Floats root = -offset / (slope + 0.0f);
            first = slope >= 0.0f ? greater(root, first) : first, last = slope < 0.0f ? lesser(root, last) : last;
            return any(seen = wanted & (first < last + 0.1f));
        };
        seen = wanted, begin = 0, end = vectors;
        if constexpr (WEIGHTED) {
            require_positive(start[1] - highest * start[2], step[1] - highest * step[2]);
            if (!require_positive(lowest * start[2] - start[1], lowest * step[2] - step[1])) return false;
        }
        Ints last_corner = views * layout.columns * layout.rows - MOST_ROWS - (UPRIGHT ? 0 : MOST_CELLS * layout.rows);
        if constexpr (UPRIGHT) {
            const Floats inverse = start[2] > 0.0f ? 1.0f / start[2] : Floats(0.0f);
            const Floats column = clamp(start[0] * inverse, leftmost, rightmost);
            const Ints c = lesser(convert<int>(column), Ints(layout.columns - 2));
            const Floats past = column - convert<float>(c), most = greater(past, 1.0f - past);
            nearer = (past > 0.5f ? c + 1 : c) * layout.rows, further = (past > 0.5f ? c : c + 1) * layout.rows;
            first_row = start[1] * inverse, row_step = step[1] * inverse;
            scale = most * inverse * inverse, ratio = (1.0f - most) / most;
            last_corner -= (c + 1) * layout.rows;
            if constexpr (WEIGHTED) {
                weights = Trapezoid(layout, bounds, 0.0f, wide, deep, column, start[2], scale);
                require_positive(weights.rising, weights.slope);
                if (!require_positive(weights.falling, -weights.slope)) return false;
            }
        }
        if constexpr (WEIGHTED) {
            begin = __builtin_reduce_min(seen ? convert<int>(first - first_voxel + 0.9f) : Ints(RUN)) / N;
            end = __builtin_reduce_max(seen & convert<int>(last - first_voxel + 0.1f)) / N + 1;
        }
        Ints unfit = 0, most_rows = 0, most_cells = 0;
        Floats columns[2], ends[2];
        const auto place_before = [&](int vector, Floats& column, Floats& row) {
            const float voxel = first_voxel + vector * N - 0.5f;
            if constexpr (UPRIGHT) return void(row = first_row + voxel * row_step);
            const Floats depth = start[2] + voxel * step[2], inverse = 1.0f / depth;
            column = (start[0] + voxel * step[0]) * inverse, row = (start[1] + voxel * step[1]) * inverse;
            unfit |= ~(depth > 0.0f);
        };
        const auto find_pixel = [](Floats place, Floats low, Floats high) { return convert<int>(clamp(place, low, high)); };
        place_before(begin, columns[0], ends[0]);
        for (int i = begin; i < end; ++i, columns[0] = columns[1], ends[0] = ends[1]) {
            place_before(i + 1, columns[1], ends[1]);
            top[i] = find_pixel(lesser(ends[0], ends[1]) - ROUNDING, highest, lowest), corner[i] = top[i] - layout.first_row;
            most_rows = greater(most_rows, find_pixel(greater(ends[0], ends[1]) + ROUNDING, highest, lowest) + 2 - top[i]);
            if constexpr (!UPRIGHT) {
                left[i] = find_pixel(lesser(columns[0], columns[1]) - ROUNDING, leftmost, rightmost);
                const Ints right = find_pixel(greater(columns[0], columns[1]) + ROUNDING, leftmost, rightmost);
                most_cells = greater(most_cells, right + 1 - left[i]);
                corner[i] += (left[i] - layout.first_column) * layout.rows;
            }
            unfit |= corner[i] > last_corner;
        }
        rows = any(seen & unfit) ? MOST_ROWS + 1 : __builtin_reduce_max(seen & most_rows);
        cells = __builtin_reduce_max(seen & most_cells);
        return true;
    }

    // For a line along the detector's columns. A window holds ROWS pixels; with none, they are gathered.
    template <int ROWS> DPT_INLINE void add_upright(int line, Floats* __restrict sum) const {
        const auto own = [&](const auto& lanes) { return lane_of(lanes, line); };
        const int highest = layout.first_row, lowest = highest + layout.rows - 1;
        const float *near = image + own(nearer), *far = image + own(further);
        const float first = own(first_row), pace = own(row_step), factor = own(scale), share = own(ratio);
        const auto blend = [&](auto fetch) { return fetch(near) + share * fetch(far); };
        const Trapezoid weight = WEIGHTED ? weights.of(line) : Trapezoid();
        // region book:upright-line
#pragma unroll 2
        for (int i = begin, stop = end; i < stop; ++i) {
            const Floats row = clamp(first + k[i] * pace, Floats(highest), Floats(lowest));
            Floats above, below, down = fraction(row);
            if constexpr (ROWS > 0) {
                const auto window = blend([&](const float* column) { return load_window<ROWS>(column + own(corner[i])); });
                const Ints offset = convert<int>(row) - own(top[i]);
                above = pick(window, offset), below = pick(window, offset + 1);
            } else {
                const Ints r = lesser(convert<int>(row), Ints(lowest - 1));
                const Pairs pairs = blend([&](const float* column) { return gather_pairs(column, r - highest); });
                above = pairs.even, below = pairs.odd, down = row - convert<float>(r);
            }
            sum[i] += (WEIGHTED ? weight.at(k[i]) : Floats(factor)) * (above + down * (below - above));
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
    template <int ROWS, int CELLS> DPT_INLINE void add_oblique(int line, Floats* __restrict sum) const {
        const auto own = [&](const auto& lanes) { return lane_of(lanes, line); };
        const int highest = layout.first_row, lowest = highest + layout.rows - 1;
        const int leftmost = layout.first_column, rightmost = leftmost + layout.columns - 1;
#pragma nounroll
        for (int i = begin; i < end; ++i) {
            const Floats depth = own(start[2]) + k[i] * step[2];
            const Floats inverse = ROWS ? 1.0f / depth : depth > 0.0f ? 1.0f / depth : Floats(0.0f);
            const Floats column = clamp((own(start[0]) + k[i] * step[0]) * inverse, Floats(leftmost), Floats(rightmost));
            const Floats row = clamp((own(start[1]) + k[i] * step[1]) * inverse, Floats(highest), Floats(lowest));
            Floats right = fraction(column), down = fraction(row), square[2][2];
            Ints c = convert<int>(column), r = convert<int>(row);
            if constexpr (ROWS > 0) {
                for (int j = 0; j < 4; ++j)
                    square[j / 2][j % 2] = pick_aside<ROWS, CELLS>(image + own(corner[i]) + j / 2 * layout.rows,
                                                                      c - own(left[i]), r - own(top[i]) + j % 2);
            } else {
                c = lesser(c, Ints(rightmost - 1)), r = lesser(r, Ints(lowest - 1));
                right = column - convert<float>(c), down = row - convert<float>(r);
                for (int side = 0; side < 2; ++side) {
                    const Pairs pairs = gather_pairs(image + side * layout.rows, (c - leftmost) * layout.rows + r - highest);
                    square[side][0] = pairs.even, square[side][1] = pairs.odd;
                }
            }
            const Floats above = square[0][0] + right * (square[1][0] - square[0][0]);
            const Floats below = square[0][1] + right * (square[1][1] - square[0][1]);
            Floats weight = inverse * inverse;
            if constexpr (WEIGHTED) weight = Trapezoid(layout, bounds, k[i], own(wide), own(deep), column, depth, weight).at(k[i]);
            sum[i] += weight * (above + down * (below - above));
        }
    }

    // Takes the smallest window that holds the pixels of all the lines.
    template <int ROWS = N, int CELLS = 2> DPT_INLINE void add() const {
        if constexpr (ROWS > 0) {
            if (rows > ROWS) return add<(ROWS < 2 * N ? ROWS + N / 2 : ROWS < MOST_ROWS ? 2 * ROWS : 0)>();
            if constexpr (!UPRIGHT)
                if (cells > CELLS) return add<(CELLS < MOST_CELLS && ROWS < MOST_ROWS ? ROWS : 0), MOST_CELLS>();
        }
        for (int line = 0; line < N; ++line) {
            Floats* sum = reinterpret_cast<Floats*>(sums + lane_of(places, line));
            if (!lane_of(seen, line)) continue;
            if constexpr (UPRIGHT) add_upright<ROWS>(line, sum);
            else add_oblique<ROWS, CELLS>(line, sum);
        }
    }
};

// The pixels that a bundle covers in a view. Without being asked for ahead, they would come from memory one by one.
struct Footprint {
    int first, columns, rows;

    Footprint() = default;
    // The lanes of `voxels` hold the bundle's corners.
    template <class Layout> DPT_INLINE Footprint(const Layout& layout, const float* m, const Floats (&voxels)[3]) {
        const auto project = [&](const float* row) { return row[0] * voxels[0] + row[1] * voxels[1] + row[2] * voxels[2] + row[3]; };
        const auto find_pixels = [&](const float* row, float start, float count) {
            return convert<int>(clamp(project(row) / project(m + 8) - start, Floats(0.0f), Floats(count - 2)));
        };
        const Ints c = find_pixels(m, layout.first_column, layout.columns), r = find_pixels(m + 4, layout.first_row, layout.rows);
        const int left = __builtin_reduce_min(c), top = __builtin_reduce_min(r);
        first = left * layout.rows + top, columns = __builtin_reduce_max(c) + 2 - left, rows = __builtin_reduce_max(r) + 2 - top;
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
inline void add_views(const wp::array_t<wp::int64>& ticket, const float* images, const float* bounds,
                      const float* matrices, int views, const Layout layout, float* volume) {
    const i64 pixels = layout.columns * layout.rows, nodes = 4 * layout.nodes;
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

        // A patch's sums and its few columns of a view stay in the first-level cache.
        const int patch_deep = deep > 2 ? N / 4 : 1, patch_wide = N / patch_deep;
        const int abreast = (wide + patch_wide - 1) / patch_wide, patches = abreast * ((deep + patch_deep - 1) / patch_deep);
        const Ints lanes = convert<int>(lane_numbers());
        const Floats corners[3] = {convert<float>(first[0] + k0 + (lanes & 1) * count),
                                   convert<float>(first[1] + a0 + (lanes >> 1 & 1) * wide),
                                   convert<float>(first[2] + b0 + (lanes >> 2 & 1) * deep)};
        bool is_seen = false;
        for (int group = 0; group < views; group += GROUP) {
            Footprint ahead[GROUP];
            for (int i = 0; i < GROUP; ++i) ahead[i] = Footprint(layout, matrices + 12 * i64((group + GROUP + i) % views), corners);
            for (int number = 0; number < patches; ++number) {
                const Ints a = number % abreast * patch_wide + lanes % patch_wide, b = number / abreast * patch_deep + lanes / patch_wide;
                Patch<Layout> patch(layout, k, &sums[0][0][0]);
                patch.places = (b * WIDE + a) * PITCH;
                patch.wide = convert<float>(first[1] + a0 + a), patch.deep = convert<float>(first[2] + b0 + b);
                const auto in_field = [&](const float* row) { return row[0] * patch.wide + row[1] * patch.deep + row[2]; };
                const Floats x = in_field(layout.field.data[0]), y = in_field(layout.field.data[1]);
                patch.wanted = (x * x + y * y <= 1.0f) & (a < wide) & (b < deep);
                for (int view = group; any(patch.wanted) && view < lesser(group + GROUP, views); ++view) {
                    patch.image = images + view * pixels, patch.bounds = bounds + view * nodes;
                    if (!patch.find_shadows(matrices + 12 * i64(view), vectors, views - view)) continue;
                    const Footprint& next = ahead[view - group];
                    for (int c = number; c < next.columns; c += patches)
                        for (int r = 0; r < next.rows; r += 16)
                            __builtin_prefetch(images + (view + GROUP) % views * pixels + next.first + c * layout.rows + r, 0, 2);
                    patch.add(), is_seen = true;
                }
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
