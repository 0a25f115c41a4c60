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

    // The last a of the box, once it is widened to whole blocks of eight as far as the grid allows.
    int end_of_blocks(const Axes& axes) const { return lesser(low[A] + ((count(A) - 1) | 7), axes.size[A] - 1); }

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

// Sums for a box of voxels, which lie `steps` apart on m, a and b. They are contiguous `along` a or b, and zero from
// the end of the box to the end of their row.
template <class Sum> struct BoxSums {
    Sum* values;
    Box box;
    int steps[3], along;

    __attribute__((noinline)) void add_to(Sum* volume, const Axes& axes, Owned owned) const {
        Box inner = box.within(axes);
        for (int axis = 0; axis < 3; ++axis) {
            if (box.low[axis] < inner.low[axis]) fold(axis, 0, 1);
            if (box.high[axis] > inner.high[axis]) fold(axis, box.count(axis) - 1, -1);
        }
        inner.low[M] = greater(inner.low[M], owned.low), inner.high[M] = lesser(inner.high[M], owned.high);
        const int x = axes.name[M] == 0 ? M : A;
        if (along == x) inner.high[A] = lesser(inner.end_of_blocks(axes), box.low[A] + steps[B] - 1);
        const Sum* corner = values;
        for (int i = 0; i < 3; ++i)
            volume += i64(inner.low[i]) * axes.stride[i], corner += (inner.low[i] - box.low[i]) * steps[i];
        if (along == x) add_rows<false>(corner, volume, axes, inner, x, M, B);
        else add_rows<true>(corner, volume, axes, inner, x, 3 - x - along, along);
    }

private:
    // What lies beyond the grid belongs to the edge voxels, which are `inward` of it.
    void fold(int axis, int beyond, int inward) const {
        const int slow = axis == M ? B : M, fast = 3 - axis - slow;
        for (int i = 0; i < box.count(slow); ++i)
            for (int j = 0; j < box.count(fast); ++j) {
                Sum* outside = values + beyond * steps[axis] + i * steps[slow] + j * steps[fast];
                outside[inward * steps[axis]] += *outside;
            }
    }

    // Adds four rows along x at a time, which are neighbours on `fast`.
    template <bool TRANSPOSED>
    DPT_INLINE void add_rows(const Sum* corner, Sum* volume, const Axes& axes, const Box& inner, int x_axis,
                             int slow, int fast) const {
        const int count = inner.count(x_axis), rows = inner.count(fast), sheets = inner.count(slow);
        const i64 x_step = steps[x_axis], row_step = steps[fast], stride = axes.stride[fast];
        const i64 sheet_step = steps[slow], sheet_stride = axes.stride[slow];
        for (int sheet = 0; sheet < sheets; ++sheet)
            for (int row = 0; row < rows; row += 4) {
                const Sum* from = corner + sheet * sheet_step + row * row_step;
                Sum* to = volume + sheet * sheet_stride + row * stride;
                const int height = lesser(rows - row, 4);
                int x = 0;
                for (; x + 8 <= count && (!TRANSPOSED || sizeof(Sum) == 4); x += 8) {
                    Quad<Vec<Sum, 8>> block;
                    if constexpr (TRANSPOSED && sizeof(Sum) == 4)
                        block = load_quads<8>([&](int lane) { return from + (x + lane) * x_step; });
#pragma unroll
                    for (int j = 0; j < 4 && j < height; ++j) {
                        Sum* run = to + j * stride + x;
                        __builtin_prefetch(run + sheet_stride + 7, 1);
                        store(run, load<8>(run) + (TRANSPOSED ? block.at[j] : load<8>(from + j * row_step + x)));
                    }
                }
#pragma clang loop vectorize(disable) unroll(disable)
                for (; x < count; ++x)
                    for (int j = 0; j < height; ++j) to[j * stride + x] += from[j * row_step + x * x_step];
            }
    }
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

    // The transpose of filling. The two halves of each voxel's sum are first joined in place.
    template <class Sum> void add_to(Sum* volume, const Axes& axes, Owned owned) {
        const int rows = box.count(B) - 1, width = pitch;
        for (int plane = 0; plane < box.count(M); ++plane) {
            const T* from = row(plane, 0);
            Sum* to = (Sum*)from;
            Vec<T, 8> carried[MOST_WIDTH / 8];
            for (int b = 0; b <= rows; ++b)
                for (int i = 0; i < width / 8; ++i, from += 16, to += 8) {
                    const Vec<T, 16> both = b < rows ? load<16>(from) : Vec<T, 16>(0);
                    store(to, convert<Sum>(b > 0 ? both.even + carried[i] : both.even));
                    carried[i] = both.odd;
                }
        }
        const int plane_step = 2 * plane_pitch * sizeof(T) / sizeof(Sum);
        BoxSums<Sum>{(Sum*)pairs, box, {plane_step, 1, pitch}, A}.add_to(volume, axes, owned);
    }
};

}  // namespace dpt
