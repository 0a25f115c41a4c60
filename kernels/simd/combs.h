// Joseph's volume gradient for packets that cross each plane like a comb: nearly evenly spaced along one axis of the
// grid, and less than a voxel apart across it. Ordinary scans have them, also with a small roll or tilt.
//
// Adding each ray to its own cell takes a store for each, and neighbours wait for each other's. Here a vector of
// neighbouring cells instead fetches the few rays that the even spacing puts near each, and is stored once.

namespace dpt {

// The first and last lanes of a packet that have whole pieces.
struct Comb {
    int first, last;
};

// How well the packets of some tiles are combs, on all the planes that they cross.
class CombFit {
    static constexpr int N = LANES<float>;
    using D = Vec<double, N>;
    D strays = 0;

public:
    double lengths[3] = {};  // the most that the outer rays are apart on a and on b

    DPT_INLINE Comb add(const Packet<float>& p) {
        const auto live = p.first <= p.last;
        if (!any(live)) return {0, 0};
        const Comb comb = {__builtin_reduce_min(live ? lane_numbers<int, N>() : N),
                           __builtin_reduce_max(live ? lane_numbers<int, N>() : 0)};
        const D share = (lane_numbers<double, N>() - double(comb.first)) * (1.0 / greater(comb.last - comb.first, 1));
        // Positions are linear in m, so their differences are greatest on the outer planes.
        const double planes[2] = {__builtin_reduce_min(p.first), __builtin_reduce_max(p.last)};
        for (const double m : planes)
            for (int k = A; k <= B; ++k) {
                double at[N];
                store(at, p.exact_low[k] + (m - p.exact_low[M]) * p.exact_slope[k]);
                const double length = at[comb.last] - at[comb.first];
                const D stray = abs(load<N>(at) - at[comb.first] - share * length);
                strays = greater(convert<i64>(live) ? stray : D(0), strays);
                lengths[k] = greater(abs(length), lengths[k]);
            }
        return comb;
    }

    // The furthest that any ray is from even spacing.
    double stray() const { return __builtin_reduce_max(strays); }
};

// Sums for a box of voxels, with the axis along the combs fastest. It borrows the memory of the usual brick.
class CombBrick : public BoxSums<float> {
    static constexpr int N = LANES<float>;
    using V = Vec<float>;
    using I = Vec<int>;
    // Covers the rounding of FP32 positions within a brick.
    static constexpr float MARGIN = 0.005f;

    int across;
    float stray, width;

public:
    CombBrick() = default;
    CombBrick(Brick<float>& memory, const CombFit& fit, const Axes& axes)
        : BoxSums{memory.pairs, {}, {}, fit.lengths[A] > fit.lengths[B] || axes.size[B] == 1 ? A : B},
          across(A + B - along),
          stray(float(fit.stray())),
          width(axes.size[across] == 1 ? 0 : float(fit.lengths[across]) + 2 * stray) {}

    bool suits() const { return width + 2 * MARGIN < 1 && stray < 1; }

    // False when the box is too large.
    bool lay_out(const Box& wanted, const Axes& axes) {
        box = wanted;
        const Box inner = box.within(axes);
        // Across the combs, positions are clamped. Along x, the box is widened to whole blocks of eight.
        box.low[across] = inner.low[across], box.high[across] = inner.high[across];
        if (axes.name[M] != 0) box.high[A] = greater(box.high[A], inner.end_of_blocks(axes));
        // Two spare lines take weights of zero. An odd number of cache lines keeps the planes in different sets.
        const i64 pitch = (box.count(along) + N - 1) / N * N, lines = box.count(across);
        const i64 plane = (pitch * (lines == 1 ? 1 : lines + 2) + 15) / 16 * 16 | 16;
        if (box.count(along) > 2 * MOST_WIDTH || plane * box.count(M) * sizeof(float) >= BRICK_BYTES) return false;
        steps[along] = 1, steps[across] = int(pitch), steps[M] = int(plane);
        __builtin_memset(values, 0, sizeof(float) * plane * box.count(M));
        return true;
    }

    template <class D> DPT_INLINE D corner_near(int axis, D) const { return double(box.low[axis]); }

    void march(const Packet<float>* packets, const Comb* combs, const Scatter<float>* seeds, int count,
               Prefetcher& prefetcher) const {
        if (box.count(across) == 1) march_over<1>(packets, combs, seeds, count, prefetcher);
        else if (width < 1e-6f) march_over<2>(packets, combs, seeds, count, prefetcher);
        else march_over<3>(packets, combs, seeds, count, prefetcher);
    }

private:
    // Where a packet adds in each plane: to a window of `vectors` vectors, whose first cell is `cells[plane]`. The
    // rays in its cell j are among the `candidates` lanes from `origin + j * density`, counted round the packet.
    struct Windows {
        V at, slope, side, side_slope, from, to, seed;
        int offsets[MOST_PLANES];
        float cells[MOST_PLANES], origins[MOST_PLANES], densities[MOST_PLANES], sides[MOST_PLANES];
        int vectors, candidates;
    };

    // The rays of a plane reach LINES lines of voxels. With two, they all share their weights across.
    template <int LINES>
    __attribute__((noinline)) void march_over(const Packet<float>* packets, const Comb* combs,
                                              const Scatter<float>* seeds, int count, Prefetcher& prefetcher) const {
        // A local copy cannot alias the stores.
        const CombBrick brick = *this;
        // Placing windows is a long chain of latencies, so several packets' overlap.
        constexpr int GROUP = 8;
        for (int i = 0; i < count;) {
            Windows group[GROUP];
            int placed = 0;
            for (; i < count && placed < GROUP; ++i) {
                if (!any(Joseph::span(packets[i], box.low[M], box.high[M]).live)) continue;
                group[placed].seed = seeds[i].seed;
                brick.place<LINES>(packets[i], combs[i], group[placed++]);
            }
            for (const Windows* w = group; w < group + placed; ++w) {
                prefetcher.step();
                if (w->vectors == 2 && w->candidates == 1) brick.add<LINES>(*w, 2, 1);
                else if (w->vectors == 2 && w->candidates == 2) brick.add<LINES>(*w, 2, 2);
                else if (w->vectors == 1 && w->candidates == 2) brick.add<LINES>(*w, 1, 2);
                else brick.add<LINES>(*w, w->vectors, w->candidates);
            }
        }
    }

    template <int LINES> DPT_INLINE void place(const Packet<float>& p, Comb comb, Windows& w) const {
        const Anchor<float> anchor(p, *this, double(box.low[M]) - p.exact_low[M]);
        const bool on_a = along == A;
        w.at = on_a ? anchor.at[A] : anchor.at[B], w.slope = on_a ? p.slope_a : p.slope_b;
        w.side = on_a ? anchor.at[B] : anchor.at[A], w.side_slope = on_a ? p.slope_b : p.slope_a;
        w.from = p.first - float(box.low[M]), w.to = p.last - float(box.low[M]);
        const auto of = [](const V& x, int lane) { return reinterpret_cast<const float*>(&x)[lane]; };
        const float slack = stray + MARGIN, pitch = float(steps[across]), gaps = float(comb.last - comb.first);
        const float near = of(w.at, comb.last) - of(w.at, comb.first);
        const float far = near + (MOST_PLANES - 1) * (of(w.slope, comb.last) - of(w.slope, comb.first));
        const float densest = gaps == 0 ? 0 : near * far > 0 ? gaps / lesser(abs(near), abs(far)) : N;
        w.vectors = int(lesser((greater(abs(near), abs(far)) + 2 * slack + 2) / N + 1, pitch / N));
        w.candidates = int(lesser(densest * (1 + 2 * slack) + 2 * MARGIN + 1, float(N)));
        // Here the lanes are planes.
        for (int i = 0; i < MOST_PLANES; i += N) {
            const V onward = lane_numbers<float, N>() + float(i);
            const auto follow = [&](const V& x, const V& dx, int lane) { return of(x, lane) + onward * of(dx, lane); };
            const V first = follow(w.at, w.slope, comb.first), last = follow(w.at, w.slope, comb.last);
            const V cell = clamp(floor(lesser(first, last) - slack), V(0), V(pitch - float(w.vectors * N)));
            const V density = gaps == 0 ? V(0) : gaps / (last - first), doubt = abs(density) * slack + MARGIN;
            V side = follow(w.side, w.side_slope, comb.first);
            if (LINES == 3) side = lesser(side, follow(w.side, w.side_slope, comb.last)) - slack;
            side = clamp(side, V(0), V(box.count(across) - 1));
            const V origin = (cell - first) * density + lesser(density, V(0)) - doubt;
            store(w.offsets + i, convert<int>(onward * float(steps[M]) + floor(side) * pitch + cell));
            store(w.origins + i, origin + float(comb.first + 2 * N + 1));
            store(w.cells + i, cell), store(w.densities + i, density);
            store(w.sides + i, LINES == 3 ? floor(side) + 1 : side - floor(side));
        }
    }

    template <int LINES> DPT_INLINE void add(const Windows& w, int vectors, int candidates) const {
        constexpr int KINDS = LINES == 3 ? 3 : 1;
        const V at = w.at, slope = w.slope, from = w.from, to = w.to, seed = w.seed, top = box.count(across) - 1;
        V onward = 0;
#pragma nounroll
        for (int i = 0; i < box.count(M); ++i, onward += 1) {
            const V position = at + onward * slope - w.cells[i], origin = w.origins[i], density = w.densities[i];
            const V side = w.sides[i];
            V amounts[KINDS] = {((onward >= from) & (onward <= to)) ? seed : V(0)}, carried[KINDS] = {};
            if constexpr (LINES == 3) {
                const V beyond = clamp(w.side + onward * w.side_slope, V(0), top) - side, whole = amounts[0];
                amounts[0] = whole * greater(-beyond, V(0)), amounts[2] = whole * greater(beyond, V(0));
                amounts[1] = whole - whole * abs(beyond);
            }
            float* window = values + w.offsets[i];
            V cell = lane_numbers<float, N>();
            for (int vector = 0; vector < vectors; ++vector, window += N, cell += float(N)) {
                I ray = convert<int>(origin + cell * density);
                V own[KINDS] = {}, next[KINDS] = {};
                for (int k = 0; k < candidates; ++k, ray += 1) {
                    const V within = permute(position, ray) - cell;
                    // As unsigned numbers, the bits of every negative float are above those of 1.
                    const auto inside = __builtin_bit_cast(Vec<unsigned>, within) < __builtin_bit_cast(unsigned, 1.0f);
                    for (int kind = 0; kind < KINDS; ++kind) {
                        const V amount = inside ? permute(amounts[kind], ray) : V(0);
                        own[kind] = k ? own[kind] + amount : amount;
                        next[kind] = k ? next[kind] + amount * within : amount * within;
                    }
                }
                for (int kind = 0; kind < KINDS; ++kind) {
                    own[kind] = own[kind] - next[kind] + move_up(carried[kind], next[kind], UpTo<N>{});
                    carried[kind] = next[kind];
                }
                for (int line = 0; line < LINES; ++line) {
                    float* sums = window + line * steps[across];
                    const V share = LINES != 2 ? V(1) : line ? side : 1 - side;
                    store(sums, load<N>(sums) + share * own[line % KINDS]);
                }
            }
        }
    }

    // Moves each lane of `x` up by one, and the last lane of `before` in.
    template <int... J> static DPT_INLINE V move_up(V before, V x, Indices<int, J...>) {
        return __builtin_shufflevector(before, x, (J + N - 1)...);
    }
};

}  // namespace dpt
