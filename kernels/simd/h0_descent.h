// The first pass of h0_grid.py, for a vector of voxels along x at a time.

namespace dpt {

template <class V> DPT_INLINE V spread_x(V m) { return m | (m & ~(LOW_X << 2)) << 1 | (m & ~LOW_X) >> 1; }
template <class V> DPT_INLINE V spread_y(V m) { return m | (m & ~(LOW_Y << 6)) << 3 | (m & ~LOW_Y) >> 3; }
template <class V> DPT_INLINE V spread_z(V m) { return m | (m & ~(LOW_Z << 18)) << 9 | m >> 9; }

template <class T, bool FULL> struct Descent {
    static constexpr int L = LANES<T>;
    static constexpr int ADJACENT = FULL ? (1 << 27) - 1 : FACES;
    using K = Keys<T>;
    using Ints = Vec<int, L>;

    const T* values;
    i64 nx, ny, nz;
    Key<T> flip;  // all ones for superlevel sets
    int *downhill, *apart;
    wp::int64* links;

    // Near either end of the buffer, lanes that would read outside it repeat the end. They are masked later.
    template <bool NEAR_END> DPT_INLINE K keys_at(i64 first) const {
        K bits;
        if (NEAR_END && (first < 0 || first + L > nx * ny * nz))
            for (int lane = 0; lane < L; ++lane)
                bits[lane] = __builtin_bit_cast(Key<T>, values[clamp<i64>(first + lane, 0, nx * ny * nz - 1)]);
        else bits = load_bits(values + first);
        const K negative = (bits < 0) ^ flip;
        return ((bits & Bits<T>::MOST) ^ negative) - negative;
    }

    template <bool NEAR_END> DPT_INLINE void packet(i64 first, i64 x, int count, int rows_inside) const {
        const K lanes = lane_numbers<Key<T>>();
        const K own = keys_at<NEAR_END>(first);
        const K inside_x[3] = {lanes != Key<T>(-x), K(-1), lanes != Key<T>(nx - 1 - x)};
        K older = 0, oldest_key = Bits<T>::MOST, oldest_bit = 0, step = 0;
        // Backwards, so that of equal keys the lowest index is taken last.
#pragma unroll
        for (int bit = 26; bit >= 0; --bit) {
            if (bit == 13 || !(rows_inside >> bit & 1)) continue;
            const i64 offset = ((bit / 9 - 1) * ny + bit / 3 % 3 - 1) * nx + bit % 3 - 1;
            const K key = keys_at<NEAR_END>(first + offset);
            const K is_older = (bit < 13 ? key <= own : key < own) & inside_x[bit % 3];
            older |= is_older & (1 << bit);
            if (ADJACENT >> bit & 1) {
                const K better = is_older & (key <= oldest_key);
                oldest_key = better ? key : oldest_key;
                oldest_bit = better ? K(1 << bit) : oldest_bit;
                step = better ? K(Key<T>(offset)) : step;
            }
        }
        // A flood that stops early only leaves the next pass a join that changes nothing.
        const Ints within = convert<int>(older);
        Ints reached = convert<int>(oldest_bit);
        for (int round = 0; round < (FULL ? 3 : 6); ++round)
            reached = within & (FULL ? spread_z(spread_y(spread_x(reached)))
                                     : spread_x(reached) | spread_y(reached) | spread_z(reached));
        const Ints rest = within & ~reached;
        const Ints waiting = (rest & ADJACENT) != 0 ? rest : Ints(0);
        const Ints below = convert<int>(lanes + step) + int(first);
        if (count == L) {
            store(apart + first, waiting);
            store(downhill + first, below);
            // Only minima have links, but storing all is quicker than choosing.
            if (any(step == 0)) store(links + first, Vec<wp::int64, L>(-1));
            return;
        }
        for (int lane = 0; lane < count; ++lane) {
            apart[first + lane] = waiting[lane];
            downhill[first + lane] = below[lane];
            links[first + lane] = -1;
        }
    }

    void run(i64 first, i64 end) const {
        const i64 reach = (nz > 1 ? nx * ny : 0) + nx + 1 + L;
        while (first < end) {
            const i64 row = first / nx, y = row % ny, z = row / ny, row_end = lesser(end, (row + 1) * nx);
            const int outside = (y == 0 ? LOW_Y : 0) | (y == ny - 1 ? LOW_Y << 6 : 0) | (z == 0 ? LOW_Z : 0) |
                                (z == nz - 1 ? LOW_Z << 18 : 0);
            for (; first < row_end; first += L) {
                const int count = lesser<i64>(L, row_end - first);
                if (first < reach || first + reach > nx * ny * nz)
                    packet<true>(first, first - row * nx, count, ~outside);
                else packet<false>(first, first - row * nx, count, ~outside);
            }
            first = row_end;
        }
    }
};

template <class T>
void descend_jobs(const wp::array_t<wp::int64>& ticket, const T* values, i64 nx, i64 ny, i64 nz, int sign, int adjacent,
                  int* downhill, int* apart, wp::int64* links) {
    const Key<T> flip = sign < 0 ? -1 : 0;
    for (i64 first; (first = take_job(ticket) * DESCENT_JOB) < nx * ny * nz;) {
        const i64 end = lesser(first + DESCENT_JOB, nx * ny * nz);
        if (adjacent == FACES) Descent<T, false>{values, nx, ny, nz, flip, downhill, apart, links}.run(first, end);
        else Descent<T, true>{values, nx, ny, nz, flip, downhill, apart, links}.run(first, end);
    }
}

}  // namespace dpt
