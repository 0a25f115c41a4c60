// A brick is a copy of the box of voxels that a tile of rays crosses in one slab.
//
// Volumes have power-of-two strides, so rays that read them directly evict each other from the caches.
// A brick is compact, repeats the edge voxels so that samples need no clamps, has the same layout for
// every major axis, and stores each voxel beside its neighbour in b, so that one load fetches a cell's face.

namespace dpt {

constexpr int MOST_PLANES = 16, MOST_WIDTH = 512, BRICK_BYTES = 512 * 1024;

// The voxels from `low` to `high` on m, a and b. It may reach one voxel beyond the grid.
struct Box {
    int low[3], high[3];

    int count(int axis) const { return high[axis] - low[axis] + 1; }
    i64 voxels() const { return i64(count(M)) * count(A) * count(B); }

    Box within(const Axes& axes) const {
        Box inner;
        for (int i = 0; i < 3; ++i) {
            inner.low[i] = clamp(low[i], 0, axes.size[i] - 1);
            inner.high[i] = clamp(high[i], 0, axes.size[i] - 1);
        }
        return inner;
    }
};

// The planes that a thread may write.
struct Owned {
    int low, high;
};

template <class T> struct Brick {
    Box box;
    int pitch, plane_pitch;  // in pairs
    alignas(64) T pairs[BRICK_BYTES / sizeof(T)];

    // False when the box is too large.
    bool lay_out(const Box& wanted) {
        if (wanted.count(A) > MOST_WIDTH) return false;
        box = wanted;
        pitch = (box.count(A) + 7) & ~7;
        // An odd number of cache lines keeps the planes in different cache sets.
        const i64 plane = (i64(pitch) * (box.count(B) - 1)) | 8;
        plane_pitch = int(plane);
        return plane * box.count(M) * 2 <= i64(BRICK_BYTES / sizeof(T));
    }

    T* row(int plane, int b) { return pairs + 2 * (plane * plane_pitch + b * pitch); }

    // False when every voxel is zero, so that the rays can skip the slab.
    bool fill(const float* volume, const Axes& axes) {
        alignas(64) T sheets[2][MOST_PLANES * MOST_WIDTH];
        Vec<int, 8> bits = 0;
        const int planes = box.count(M), width = pitch;
        for (int b = 0; b < box.count(B); ++b) {
            const T *before = sheets[~b & 1], *after = sheets[b & 1];
            read_sheet(sheets[b & 1], volume, axes, clamp(box.low[B] + b, 0, axes.size[B] - 1));
            if (b == 0) continue;
            for (int plane = 0; plane < planes; ++plane, before += width, after += width) {
                T* to = row(plane, b - 1);
                for (int a = 0; a < width; a += 8) {
                    const auto x = load<8>(before + a), y = load<8>(after + a);
                    bits |= __builtin_bit_cast(Vec<int, 8>, x) | __builtin_bit_cast(Vec<int, 8>, y);
                    store(to + 2 * a, __builtin_shufflevector(x, y, 0, 8, 1, 9, 2, 10, 3, 11));
                    store(to + 2 * a + 8, __builtin_shufflevector(x, y, 4, 12, 5, 13, 6, 14, 7, 15));
                }
            }
        }
        return __builtin_reduce_or(bits) != 0;
    }

    void clear() { __builtin_memset(pairs, 0, sizeof(T) * 2 * plane_pitch * box.count(M)); }

    // The transpose of `fill`.
    void add_to(float* volume, const Axes& axes, Owned owned) {
        alignas(64) float sheet[MOST_PLANES * MOST_WIDTH];
        const int planes = box.count(M), width = pitch, rows = box.count(B) - 1;
        for (int b = 0; b <= rows; ++b) {
            for (int plane = 0; plane < planes; ++plane) {
                const T *own = row(plane, lesser(b, rows - 1)), *before = row(plane, greater(b - 1, 0));
                for (int a = 0; a < width; a += 8) {
                    Vec<T, 8> sum = 0;
                    if (b < rows) sum = load<16>(own + 2 * a).even;
                    if (b > 0) sum += load<16>(before + 2 * a).odd;
                    store(sheet + plane * width + a, convert<float>(sum));
                }
            }
            add_sheet(sheet, volume, axes, clamp(box.low[B] + b, 0, axes.size[B] - 1), owned);
        }
    }

private:
    // A sheet is the box's voxels at one b, as [m][a].
    void read_sheet(float* sheet, const float* volume, const Axes& axes, int b) const {
        const Box inner = box.within(axes);
        const int planes = inner.count(M), count = inner.count(A), width = pitch;
        const int first_plane = inner.low[M] - box.low[M], first = inner.low[A] - box.low[A];
        const i64 m_stride = axes.stride[M], a_stride = axes.stride[A];
        const float* from = volume + inner.low[M] * m_stride + inner.low[A] * a_stride + i64(b) * axes.stride[B];
        float* to = sheet + first_plane * width + first;
        for (int plane = 0; plane < planes; ++plane)
            store(sheet + (first_plane + plane + 1) * width - 8, Vec<float, 8>(0));
        // The last block of a run steps back rather than reading beyond it.
        if (count >= 8 && a_stride == 1) {
            for (int plane = 0; plane < planes; ++plane)
                for (int next = 0; next < count; next += 8) {
                    const int a = lesser(next, count - 8);
                    store(to + plane * width + a, load<8>(from + plane * m_stride + a));
                }
        } else if (count >= 8 && planes >= 4 && m_stride == 1) {
            for (int next = 0; next < count; next += 8)
                for (int group = 0; group < planes; group += 4) {
                    const int a = lesser(next, count - 8), plane = lesser(group, planes - 4);
                    const auto block = load_quads<8>([&](int lane) { return from + (a + lane) * a_stride + plane; });
                    for (int j = 0; j < 4; ++j) store(to + (plane + j) * width + a, block.at[j]);
                }
        } else {
            for (int a = 0; a < count; ++a)
                for (int plane = 0; plane < planes; ++plane)
                    to[plane * width + a] = from[plane * m_stride + a * a_stride];
        }
        if (first > 0)
            for (int plane = 0; plane < planes; ++plane) to[plane * width - 1] = to[plane * width];
        if (box.high[A] > inner.high[A])
            for (int plane = 0; plane < planes; ++plane) to[plane * width + count] = to[plane * width + count - 1];
        if (first_plane > 0)
            for (int a = 0; a < width; ++a) sheet[a] = sheet[width + a];
        if (box.high[M] > inner.high[M]) {
            float* last = sheet + (first_plane + planes) * width;
            for (int a = 0; a < width; ++a) last[a] = last[a - width];
        }
    }

    void add_sheet(float* sheet, float* volume, const Axes& axes, int b, Owned owned) const {
        const Box inner = box.within(axes);
        const int count = inner.count(A), first = inner.low[A] - box.low[A], width = pitch;
        if (box.low[M] < inner.low[M])
            for (int a = 0; a < width; ++a) sheet[width + a] += sheet[a];
        if (box.high[M] > inner.high[M]) {
            float* last = sheet + (box.count(M) - 1) * width;
            for (int a = 0; a < width; ++a) last[a - width] += last[a];
        }
        const int low = greater(inner.low[M], owned.low), planes = lesser(inner.high[M], owned.high) - low + 1;
        const i64 m_stride = axes.stride[M], a_stride = axes.stride[A];
        float* from = sheet + (low - box.low[M]) * width + first;
        float* to = volume + low * m_stride + inner.low[A] * a_stride + i64(b) * axes.stride[B];
        if (first > 0)
            for (int plane = 0; plane < planes; ++plane) from[plane * width] += from[plane * width - 1];
        if (box.high[A] > inner.high[A])
            for (int plane = 0; plane < planes; ++plane) from[plane * width + count - 1] += from[plane * width + count];

        int blocked_planes = 0;
        // The sheet is zero beyond the box, so whole blocks may run on wherever the volume does.
        const int rounded = (count + 7) & ~7;
        const int blocked =
            first + rounded <= width && rounded <= axes.size[A] - inner.low[A] && box.high[A] == inner.high[A]
                ? rounded
                : count & ~7;
        if (a_stride == 1) {
            blocked_planes = planes;
            for (int plane = 0; plane < planes; ++plane)
                for (int a = 0; a < blocked; a += 8) {
                    float* run = to + plane * m_stride + a;
                    store(run, load<8>(run) + load<8>(from + plane * width + a));
                }
        } else if (m_stride == 1) {
            blocked_planes = planes & ~3;
            for (int a = 0; a < blocked; a += 8)
                for (int plane = 0; plane < blocked_planes; plane += 4) {
                    Quad<Vec<float, 8>> block;
                    for (int j = 0; j < 4; ++j) block.at[j] = load<8>(from + (plane + j) * width + a);
                    add_quads([&](int lane) { return to + (a + lane) * a_stride + plane; }, block);
                }
        }
        for (int a = blocked_planes < planes ? 0 : blocked; a < count; ++a)
#pragma clang loop vectorize(disable) unroll(disable)
            for (int plane = a < blocked ? blocked_planes : 0; plane < planes; ++plane)
                to[plane * m_stride + a * a_stride] += from[plane * width + a];
    }
};

// Asks for the next slab's voxels a few at a time, so that memory works while the rays march.
struct Prefetcher {
    const float* corner = nullptr;
    int run = 0, runs = 0, sheets = 0, done = 0, share = 0;
    i64 run_stride = 0, sheet_stride = 0;

    Prefetcher() = default;
    Prefetcher(const float* volume, const Axes& axes, const Box& box, int steps) : corner(volume) {
        const Box inner = box.within(axes);
        const int along = axes.name[M] == 0 ? M : A, across = along == M ? A : M;
        for (int i = 0; i < 3; ++i) corner += i64(inner.low[i]) * axes.stride[i];
        run = inner.count(along), runs = inner.count(across), sheets = inner.count(B);
        run_stride = axes.stride[across], sheet_stride = axes.stride[B];
        share = int(i64(runs) * sheets / steps) + 1;
    }

    DPT_INLINE void step() {
        for (int i = 0; i < share && sheets > 0; ++i) {
            const float* from = corner + done * run_stride;
            for (int k = 0; k < run - 1; k += 16) __builtin_prefetch(from + k, 0, 2);
            __builtin_prefetch(from + run - 1, 0, 2);
            if (++done == runs) done = 0, --sheets, corner += sheet_stride;
        }
    }
};

}  // namespace dpt
