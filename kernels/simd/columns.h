// Joseph depths when the detector's columns run along the grid's z axis, as in most circular orbits.
//
// The rays of a packet then cross each plane at one a, and at evenly spaced b. If they are less than a slice apart,
// one vector along b holds all their voxels, so two loads and two permutations replace a load for each ray.

namespace dpt {

// Lane i gets x[index[i] modulo N].
template <int N> DPT_INLINE Vec<float, N> permute(Vec<float, N> x, Vec<int, N> index) {
#if defined(__AVX512F__)
    if constexpr (N == 16) return __builtin_ia32_permvarsf512(x, index);
#endif
#if defined(__AVX2__)
    if constexpr (N == 8) return __builtin_ia32_permvarsf256(x, index);
#endif
    return __builtin_shufflevector(x, index);
}

// A packet that lies down one column of the detector.
struct Column {
    static constexpr int N = LANES<float>;

    struct Line {
        double at_zero, slope;

        double operator()(double m) const { return at_zero + m * slope; }
    };
    // As functions of m: the rays' a, the first ray's b, and the step in b from one ray to the next.
    Line a, b, gap;

    // Whether a step down a column changes neither x nor y, beyond rounding.
    static bool suits(const Beam& beam, const Axes& axes) {
        if (axes.name[B] != 2) return false;
        const double pitch = abs(beam.start[2].term[2]) + abs(beam.direction[2].term[2]);
        double drift = 0;
        for (int i = 0; i < 2; ++i) drift += abs(beam.start[i].term[2]) + abs(beam.direction[i].term[2]);
        return drift <= 1e-9 * pitch;
    }

    Column() = default;
    Column(const Beam& beam, const Axes& axes, const Place<double>& first) {
        const double start_m = beam.start[axes.name[M]](first);
        const double inverse_m = 1 / beam.direction[axes.name[M]](first);
        const auto line = [&](double start, double direction) {
            return Line{start - start_m * (direction * inverse_m), direction * inverse_m};
        };
        a = line(beam.start[axes.name[A]](first), beam.direction[axes.name[A]](first));
        b = line(beam.start[2](first), beam.direction[2](first));
        gap = line(beam.start[2].term[2], beam.direction[2].term[2]);
    }

    // Whether one vector holds the voxels of all the rays at m.
    bool fits(double m) const { return abs(gap(m)) * (N - 1) < N - 2.01; }
};

// A brick with b fastest, then a, then m.
struct ColumnBrick {
    static constexpr int N = LANES<float>;
    using V = Vec<float>;

    Box box;
    int pitch, plane_pitch;
    float* values;
    bool filled = false;  // with any voxel that is not zero

    ColumnBrick() = default;
    // A vector may start before the first column or end after the last, so each side has a margin.
    ColumnBrick(float* memory, const Box& box)
        : box(box),
          pitch((box.count(B) + 3) & ~3),
          plane_pitch(int(lesser(i64(pitch) * box.count(A), i64(BRICK_BYTES))) | 16),
          values(memory + 16) {}

    bool fits(const Axes& axes) const {
        const i64 floats = 16 + i64(plane_pitch) * box.count(M) + pitch + N;
        return floats * sizeof(float) <= BRICK_BYTES && box.count(A) <= MOST_WIDTH && box.count(B) <= MOST_WIDTH &&
               box.within(axes).count(axes.name[M] == 0 ? M : A) >= 8;
    }

    // The march is too short to hide the next slab's fetch, so it starts here.
    template <class T>
    __attribute__((noinline)) void fill(const Voxels& source, const Axes& axes, Prefetcher& next_slab) {
        // Local copies cannot alias the stores.
        const Voxels voxels = source;
        const Box box = this->box, inner = box.within(axes);
        const int X = axes.name[M] == 0 ? M : A, Y = X == M ? A : M, count = inner.count(X), height = box.count(B);
        const i64 x_step = X == M ? plane_pitch : pitch, y_step = X == M ? pitch : plane_pitch;
        // Rows are short when m is along x, so the prefetch then runs further ahead.
        const i64 ahead = (X == M ? 3 : 1) * i64(axes.stride[Y]) + 7;
        Vec<int, 8> bits = 0;
        i64 slices[MOST_WIDTH + 4];
        for (int b = 0; b < height + 4; ++b)
            slices[b] = i64(clamp(box.low[B] + b, inner.low[B], inner.high[B])) * axes.stride[B];
        for (int y = box.low[Y]; y <= box.high[Y]; ++y) {
            const T* row = voxels.as<T>() + i64(clamp(y, inner.low[Y], inner.high[Y])) * axes.stride[Y] + inner.low[X];
            // Only four slices at a time, because all of them may fall in one set of the first cache.
            for (int b = 0; b < height; b += 4) {
                if (X == A || b == 0) next_slab.step();
                const T* from[4] = {row + slices[b], row + slices[b + 1], row + slices[b + 2], row + slices[b + 3]};
                float* to = values + (y - box.low[Y]) * y_step + (inner.low[X] - box.low[X]) * x_step + b;
#pragma nounroll
                for (int next = 0; next < count; next += 8) {
                    const int x = lesser(next, count - 8);
                    Quad<Vec<float, 8>> block;
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        __builtin_prefetch(from[j] + ahead + x, 0, 2);
                        block.at[j] = voxels.to_field(convert<float>(load<8>(from[j] + x)));
                        bits |= __builtin_bit_cast(Vec<int, 8>, block.at[j]);
                    }
                    block = transpose(block, UpTo<8>{});
#pragma unroll
                    for (int j = 0; j < 4; ++j) {
                        store(to + (x + j) * x_step, Vec<float, 4>(block.at[j].lo));
                        store(to + (x + j + 4) * x_step, Vec<float, 4>(block.at[j].hi));
                    }
                }
                if (box.low[X] < inner.low[X]) store(to - x_step, load<4>(to));
                if (box.high[X] > inner.high[X]) store(to + count * x_step, load<4>(to + (count - 1) * x_step));
            }
        }
        filled = __builtin_reduce_or(bits) != 0;
    }

    // Adds to `sum` each ray's samples from `first` to `last`, on those of a slab's planes that the brick holds.
    // They are placed from the slab's corner, so their bits do not depend on the brick.
    DPT_INLINE V march(const Column& column, V first, V last, const Box& slab, V sum) const {
        const int low = slab.low[M], high = slab.high[M];
        const int begin = greater(box.low[M], low) - low, end = lesser(box.high[M], high) - low;
        const bool whole = all((first <= float(low)) & (last >= float(high)));
        if (!whole && !any((first <= float(high)) & (last >= float(low)))) return sum;
        const float corner = float((slab.low[A] - box.low[A]) * pitch + slab.low[B] - box.low[B]);
        const V lane = lane_numbers<float, N>();

        // Here the lanes are planes.
        int offsets[MOST_PLANES];
        float within_a[MOST_PLANES], first_b[MOST_PLANES], gaps[MOST_PLANES];
        for (int i = 0; i < MOST_PLANES; i += N) {
            const V onward = lane + float(i);
            const auto follow = [&](const Column::Line& line, int origin) {
                return float(line(low) - origin) + onward * float(line.slope);
            };
            const V a = follow(column.a, slab.low[A]), b = follow(column.b, slab.low[B]), gap = follow(column.gap, 0);
            const V lowest = floor(lesser(b, b + float(N - 1) * gap));
            // On planes where every ray is idle, the position may be anywhere.
            const V offset = clamp(floor(a) * float(pitch) + lowest + corner, V(-N), V(plane_pitch));
            store(offsets + i, convert<int>(offset + (onward + float(low - box.low[M])) * float(plane_pitch)));
            store(within_a + i, a - floor(a)), store(first_b + i, b - lowest), store(gaps + i, gap);
        }
        // This keeps the arrays in memory, from which a broadcast is one load.
        asm volatile("" : : "r"(offsets), "r"(within_a), "r"(first_b), "r"(gaps) : "memory");

        const auto sample = [&](int i) __attribute__((always_inline)) {
            const V near = load<N>(values + offsets[i]), far = load<N>(values + offsets[i] + pitch);
            const V along_b = near + within_a[i] * (far - near), b = first_b[i] + lane * gaps[i];
            const auto cell = convert<int>(b);
            const V below = permute(along_b, cell), above = permute(along_b, cell + 1);
            return below + (b - convert<float>(cell)) * (above - below);
        };
        V m = float(low + begin);
        if (whole)
            for (int i = begin; i <= end; ++i) sum += sample(i);
        else
            for (int i = begin; i <= end; ++i, m += 1) sum += ((m >= first) & (m <= last)) ? sample(i) : V(0);
        return sum;
    }
};

}  // namespace dpt
