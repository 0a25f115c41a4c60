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

    Box joined(const Box& other) const {
        Box both;
        for (int i = 0; i < 3; ++i)
            both.low[i] = lesser(low[i], other.low[i]), both.high[i] = greater(high[i], other.high[i]);
        return both;
    }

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
        if (wanted.count(A) > MOST_WIDTH || wanted.count(B) > MOST_WIDTH) return false;
        box = wanted;
        pitch = (box.count(A) + 7) & ~7;
        // An odd number of cache lines keeps the planes in different cache sets.
        const i64 plane = (i64(pitch) * (box.count(B) - 1)) | 8;
        plane_pitch = int(plane);
        return plane * box.count(M) * 2 <= i64(BRICK_BYTES / sizeof(T));
    }

    T* row(int plane, int b) { return pairs + 2 * (plane * plane_pitch + b * pitch); }

    void clear() { __builtin_memset(pairs, 0, sizeof(T) * 2 * plane_pitch * box.count(M)); }

    // The transpose of filling.
    template <class Sum> void add_to(Sum* volume, const Axes& axes, Owned owned) {
        alignas(64) Sum sheet[MOST_PLANES * MOST_WIDTH];
        const int planes = box.count(M), width = pitch, rows = box.count(B) - 1;
        for (int b = 0; b <= rows; ++b) {
            for (int plane = 0; plane < planes; ++plane) {
                const T *own = row(plane, lesser(b, rows - 1)), *before = row(plane, greater(b - 1, 0));
                for (int a = 0; a < width; a += 8) {
                    Vec<T, 8> sum = 0;
                    if (b < rows) sum = load<16>(own + 2 * a).even;
                    if (b > 0) sum += load<16>(before + 2 * a).odd;
                    store(sheet + plane * width + a, convert<Sum>(sum));
                }
            }
            add_sheet(sheet, volume, axes, clamp(box.low[B] + b, 0, axes.size[B] - 1), owned);
        }
    }

private:
    // A sheet is the box's voxels at one b, as [m][a].
    template <class Sum>
    void add_sheet(Sum* sheet, Sum* volume, const Axes& axes, int b, Owned owned) const {
        const Box inner = box.within(axes);
        const int count = inner.count(A), first = inner.low[A] - box.low[A], width = pitch;
        if (box.low[M] < inner.low[M])
            for (int a = 0; a < width; ++a) sheet[width + a] += sheet[a];
        if (box.high[M] > inner.high[M]) {
            Sum* last = sheet + (box.count(M) - 1) * width;
            for (int a = 0; a < width; ++a) last[a - width] += last[a];
        }
        const int low = greater(inner.low[M], owned.low), planes = lesser(inner.high[M], owned.high) - low + 1;
        const i64 m_stride = axes.stride[M], a_stride = axes.stride[A];
        Sum* from = sheet + (low - box.low[M]) * width + first;
        Sum* to = volume + low * m_stride + inner.low[A] * a_stride + i64(b) * axes.stride[B];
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
                    Sum* run = to + plane * m_stride + a;
                    store(run, load<8>(run) + load<8>(from + plane * width + a));
                }
        } else if (m_stride == 1) {
            blocked_planes = planes & ~3;
            for (int a = 0; a < blocked; a += 8)
                for (int plane = 0; plane < blocked_planes; plane += 4) {
                    Quad<Vec<Sum, 8>> block;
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

}  // namespace dpt
