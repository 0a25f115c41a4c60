// Copying the volume into bricks. Stored voxels are converted on the way, so that needs no pass of its own.

namespace dpt {

// The volume as it is stored, in FP32 or int16, with the function that gives the field.
struct Voxels {
    const char* bytes;
    bool is_int16;
    VoxelMap map;
    enum { IDENTITY, RAMP, TENT } form;

    Voxels(const float* fp32, const short* int16, VoxelMap map)
        : bytes(fp32 ? (const char*)fp32 : (const char*)int16),
          is_int16(!fp32),
          map(map),
          form(map.is_identity() ? IDENTITY : map.is_ramp() ? RAMP : TENT) {}
    explicit Voxels(const float* mu) : bytes((const char*)mu), is_int16(false), map(), form(IDENTITY) {}

    template <class T> const T* as() const { return reinterpret_cast<const T*>(bytes); }

    template <class V> DPT_INLINE V to_field(V stored) const {
        return form == IDENTITY ? stored : form == RAMP ? map.ramp(stored) : map(stored);
    }

    // Each lane's four voxels at `first` plus 0, `b`, `a` and `a + b`.
    template <int N> DPT_INLINE Quad<Vec<float, N>> read_faces(const Vec<int, N>& first, i64 a, i64 b) const {
        if (is_int16 || form != IDENTITY) return read_mapped_faces<N>(first, a, b);
        if (a != 1) return gather_faces<N>(as<float>(), first, a, b);
        // One load fetches two neighbours along x. `BrickField` says why the indices are volatile.
        const volatile unsigned* index = reinterpret_cast<const volatile unsigned*>(&first);
        Vec<double, N> near, far;
#pragma unroll
        for (int lane = 0; lane < N; ++lane) {
            const u64 i = index[lane];
            near[lane] = __builtin_bit_cast(double, load<2>(as<float>() + i));
            far[lane] = __builtin_bit_cast(double, load<2>(as<float>() + b + i));
        }
        const auto x = __builtin_bit_cast(Vec<float, 2 * N>, near), y = __builtin_bit_cast(Vec<float, 2 * N>, far);
        return {{x.even, y.even, x.odd, y.odd}};
    }

    template <int N, class T>
    static DPT_INLINE Quad<Vec<float, N>> gather_faces(const T* voxels, const Vec<int, N>& first, i64 a, i64 b) {
        const volatile unsigned* index = reinterpret_cast<const volatile unsigned*>(&first);
        const T* corners[4] = {voxels, voxels + b, voxels + a, voxels + a + b};
        Quad<Vec<float, N>> face;
#pragma unroll
        for (int lane = 0; lane < N; ++lane) {
            const u64 i = index[lane];
            for (int j = 0; j < 4; ++j) face.at[j][lane] = corners[j][i];
        }
        return face;
    }

private:
    template <int N>
    __attribute__((noinline)) Quad<Vec<float, N>> read_mapped_faces(const Vec<int, N>& first, i64 a, i64 b) const {
        auto face = is_int16 ? gather_faces<N>(as<short>(), first, a, b) : gather_faces<N>(as<float>(), first, a, b);
        for (auto& corner : face.at) corner = to_field(corner);
        return face;
    }
};

// Fills one brick from voxels of type T, eight along a at a time.
template <class T> class BrickFiller {
    using V = Vec<float, 8>;
    // Unpacking works within each half of a register. It gives pairs in order if the lanes start in this one.
    static constexpr int ORDER[8] = {0, 1, 4, 5, 2, 3, 6, 7};
    // Power-of-two strides evict much of what `Prefetcher` fetched, so it is asked for again this many rows ahead.
    static constexpr int AHEAD = 2;

    const Voxels voxels;
    const Box box, inner;
    const int planes, count, rows;
    const i64 m_stride, a_stride, plane_step, row_step;
    const T* corner;
    float* first;  // the pairs of `corner`
    Vec<int, 8> bits = 0;

public:
    DPT_INLINE BrickFiller(Brick<float>& brick, const Voxels& voxels, const Axes& axes)
        : voxels(voxels),
          box(brick.box),
          inner(box.within(axes)),
          planes(inner.count(M)),
          count(inner.count(A)),
          rows(box.count(B)),
          m_stride(axes.stride[M]),
          a_stride(axes.stride[A]),
          plane_step(2 * brick.plane_pitch),
          row_step(2 * brick.pitch),
          corner(voxels.as<T>() + inner.low[M] * m_stride + inner.low[A] * a_stride),
          first(brick.row(inner.low[M] - box.low[M], 0) + 2 * (inner.low[A] - box.low[A])) {}

    // Returns false when every voxel is zero, so that the rays can skip the slab.
    DPT_INLINE bool fill(const Axes& axes) {
        i64 offsets[MOST_WIDTH + AHEAD];
        for (int b = 0; b < rows; ++b) offsets[b] = i64(clamp(box.low[B] + b, 0, axes.size[B] - 1)) * axes.stride[B];
        for (int b = 0; b < AHEAD; ++b) offsets[rows + b] = offsets[b] + (a_stride == 1 ? m_stride : 8 * a_stride);
        if (count >= 8 && a_stride == 1) copy_rows(offsets);
        else if (count >= 8 && planes >= 4) transpose_rows(offsets);
        else copy_narrow(offsets);
        repeat_edges();
        return __builtin_reduce_or(bits) != 0;
    }

private:
    // Row 0 has no row before it. What it writes, row 1 overwrites.
    DPT_INLINE float* destination(int plane, int b) const {
        return first + plane * plane_step + greater(b - 1, 0) * row_step;
    }

    DPT_INLINE void store_pairs(float* to, V& before, V stored) {
        const V field = voxels.to_field(stored);
        bits |= __builtin_bit_cast(Vec<int, 8>, field);
        store(to, __builtin_shufflevector(before, field, 0, 8, 1, 9, 4, 12, 5, 13));
        store(to + 8, __builtin_shufflevector(before, field, 2, 10, 3, 11, 6, 14, 7, 15));
        before = field;
    }

    // For a along x. The last block of a row steps back rather than reading beyond it.
    DPT_INLINE void copy_rows(const i64* offsets) {
        V before[MOST_WIDTH / 8];
        for (int plane = 0; plane < planes; ++plane)
            for (int b = 0; b < rows; ++b) {
                const T *from = corner + plane * m_stride + offsets[b], *ahead = from - offsets[b] + offsets[b + AHEAD];
                float* to = destination(plane, b);
                const auto copy = [&](int a, V& kept) __attribute__((always_inline)) {
                    __builtin_prefetch(ahead + a, 0, 2);
                    const V x = convert<float>(load<8>(from + a));
                    store_pairs(to + 2 * a, kept, __builtin_shufflevector(x, x, 0, 1, 4, 5, 2, 3, 6, 7));
                };
                V* kept = before;
#pragma nounroll
                for (int a = 0; a < count - 8; a += 8) copy(a, *kept++);
                copy(count - 8, *kept);
            }
    }

    // For m along x.
    DPT_INLINE void transpose_rows(const i64* offsets) {
        V before[MOST_PLANES];
        for (int next = 0; next < count; next += 8) {
            const int a = lesser(next, count - 8);
            for (int b = 0; b < rows; ++b) {
                const T *from = corner + a * a_stride + offsets[b], *ahead = corner + a * a_stride + offsets[b + AHEAD];
                for (int lane = 0; lane < 8; ++lane) {
                    __builtin_prefetch(ahead + lane * a_stride, 0, 2);
                    __builtin_prefetch(ahead + lane * a_stride + planes - 1, 0, 2);
                }
#pragma nounroll
                for (int group = 0; group < planes; group += 4) {
                    const int plane = lesser(group, planes - 4);
                    const auto block = load_quads<8>([&](int lane) { return from + ORDER[lane] * a_stride + plane; });
                    float* to = destination(plane, b) + 2 * a;
#pragma unroll
                    for (int j = 0; j < 4; ++j) store_pairs(to + j * plane_step, before[group + j], block.at[j]);
                }
            }
        }
    }

    // For boxes too small for whole blocks.
    DPT_INLINE void copy_narrow(const i64* offsets) {
        for (int plane = 0; plane < planes; ++plane)
            for (int a = 0; a < count; a += 8) {
                V before = 0;
                for (int b = 0; b < rows; ++b) {
                    const T* from = corner + plane * m_stride + offsets[b];
                    V x;
#pragma unroll
                    for (int lane = 0; lane < 8; ++lane) x[lane] = from[lesser(a + ORDER[lane], count - 1) * a_stride];
                    float pairs[16];
                    store_pairs(pairs, before, x);
                    float* to = destination(plane, b) + 2 * a;
                    // A row has room for a whole block, less the repeated edge before it.
                    __builtin_memcpy(to, pairs, 14 * sizeof(float));
                    if (a + 8 <= count) store(to + 14, load<2>(pairs + 14));
                }
            }
    }

    DPT_INLINE void repeat_edges() {
        const auto repeat_column = [&](int to, int from) {
            for (int plane = 0; plane < planes; ++plane)
                for (int b = 1; b < rows; ++b)
                    store(destination(plane, b) + 2 * to, load<2>(destination(plane, b) + 2 * from));
        };
        if (box.low[A] < inner.low[A]) repeat_column(-1, 0);
        if (box.high[A] > inner.high[A]) repeat_column(count, count - 1);
        float* start = first - 2 * (inner.low[A] - box.low[A]);
        const u64 bytes = plane_step * sizeof(float);
        if (box.low[M] < inner.low[M]) __builtin_memcpy(start - plane_step, start, bytes);
        if (box.high[M] > inner.high[M])
            __builtin_memcpy(start + planes * plane_step, start + (planes - 1) * plane_step, bytes);
    }
};

template <class T>
__attribute__((noinline)) bool fill_from(Brick<float>& brick, const Voxels& voxels, const Axes& axes) {
    return BrickFiller<T>(brick, voxels, axes).fill(axes);
}

inline bool fill_brick(Brick<float>& brick, const Voxels& voxels, const Axes& axes) {
    return voxels.is_int16 ? fill_from<short>(brick, voxels, axes) : fill_from<float>(brick, voxels, axes);
}

// Asks for the next slab's voxels a few at a time, so that memory works while the rays march.
struct Prefetcher {
    const char* corner = nullptr;
    int run = 0, runs = 0, sheets = 0, done = 0, share = 0;
    i64 run_stride = 0, sheet_stride = 0;  // in bytes, as `run` is

    Prefetcher() = default;
    Prefetcher(const Voxels& voxels, const Axes& axes, const Box& box, int steps)
        : Prefetcher(voxels.bytes, voxels.is_int16 ? 2 : 4, axes, box, steps) {}
    template <class T>
    Prefetcher(const T* volume, const Axes& axes, const Box& box, int steps)
        : Prefetcher((const char*)volume, sizeof(T), axes, box, steps) {}

    Prefetcher(const char* volume, i64 size, const Axes& axes, const Box& box, int steps) : corner(volume) {
        const Box inner = box.within(axes);
        const int along = axes.name[M] == 0 ? M : A, across = along == M ? A : M;
        for (int i = 0; i < 3; ++i) corner += size * inner.low[i] * axes.stride[i];
        run = int(size * lesser(inner.count(along), MOST_WIDTH)), runs = inner.count(across), sheets = inner.count(B);
        run_stride = size * axes.stride[across], sheet_stride = size * axes.stride[B];
        share = int(i64(runs) * sheets / steps) + 1;
    }

    DPT_INLINE void step() {
        for (int i = 0; i < share && sheets > 0; ++i) {
            const char* from = corner + done * run_stride;
#pragma nounroll
            for (int k = run - 1; k > 0; k -= 64) __builtin_prefetch(from + k, 0, 2);
            if (run > 64) __builtin_prefetch(from, 0, 2);
            if (++done == runs) done = 0, --sheets, corner += sheet_stride;
        }
    }
};

}  // namespace dpt
