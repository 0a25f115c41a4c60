// Sorting explicit rays, so that the rays of a tile share a major axis, and those of a packet enter and leave
// the grid near each other. The order affects only speed and rounding, so FP32 is enough to choose it.

namespace dpt {

// Two bits for the major axis, and then five bits of each coordinate of the chord's two ends, interleaved.
DPT_INLINE Vec<unsigned> make_keys(const Scene& scene, const Beam& beam, Vec<int> ray) {
    using V = Vec<float>;
    using U = Vec<unsigned>;
    const auto places = beam.read_rays(ray);
    V start[3], direction[3], near = 0, far = 1;
    for (int i = 0; i < 3; ++i) {
        start[i] = convert<float>(beam.start[i](places.start)) + 0.5f;
        direction[i] = convert<float>(beam.direction[i](places.direction));
        const V inverse = 1 / direction[i], x = -start[i] * inverse, y = (float(scene.size[i]) - start[i]) * inverse;
        near = greater(lesser(x, y), near), far = lesser(greater(x, y), far);
    }
    const auto z_leads = abs(direction[2]) > greater(abs(direction[0]), abs(direction[1]));
    const auto y_leads = ~z_leads & (abs(direction[1]) > abs(direction[0]));
    const auto rising = (z_leads ? direction[2] : y_leads ? direction[1] : direction[0]) > 0;
    U key = 0;
    for (int end = 0; end < 2; ++end) {
        const V s = (end == 0 ? rising : ~rising) ? near : far;
        U bits[3];
        for (int i = 0; i < 3; ++i) {
            const V cell = clamp((start[i] + s * direction[i]) * (32.0f / scene.size[i]), V(0), V(31));
            // This moves bit k to bit 6k.
            bits[i] = (__builtin_bit_cast(U, convert<int>(cell)) * 0x108421u) & 0x1041041u;
        }
        // The major axis counts most, since a lane idles wherever only the others have samples.
        const U m = z_leads ? bits[2] : y_leads ? bits[1] : bits[0];
        const U a = (z_leads | y_leads) ? bits[0] : bits[1], b = z_leads ? bits[1] : bits[2];
        key |= (m << 4 | b << 2 | a) << end;
    }
    // Misses come last.
    return (near < far ? key : U((1u << 30) - 1)) | (z_leads ? U(2u << 30) : y_leads ? U(1u << 30) : U(0));
}

// Each job sorts a block of rays, by three passes of a radix sort. `order` has room for two entries per ray, and
// its first half gets the result.
inline void sort_rays(const wp::array_t<wp::int64>& ticket, const Scene& scene, u64* order) {
    constexpr int N = LANES<float>, BITS = 11, BINS = 1 << BITS;
    const Beam beam(scene, 0);
    const auto digit = [](u64 entry, int pass) { return (entry >> (32 + BITS * pass)) & (BINS - 1); };
    for (i64 job; (job = take_job(ticket)) <= (scene.columns - 1) / SORTED_RAYS;) {
        const int first = int(job * SORTED_RAYS), count = lesser(scene.columns - first, int(SORTED_RAYS));
        u64 *const result = order + first, *const spare = result + scene.columns;
        int starts[3][BINS] = {};
        for (int i = 0; i < count; i += N) {
            Vec<int> ray;
            for (int lane = 0; lane < N; ++lane) ray[lane] = first + lesser(i + lane, count - 1);
            unsigned keys[N];
            store(keys, make_keys(scene, beam, ray));
            for (int lane = 0; lane < lesser(N, count - i); ++lane) {
                spare[i + lane] = u64(keys[lane]) << 32 | u64(first + i + lane);
                for (int pass = 0; pass < 3; ++pass) ++starts[pass][digit(spare[i + lane], pass)];
            }
        }
        for (int pass = 0; pass < 3; ++pass) {
            const u64* from = pass == 1 ? result : spare;
            u64* to = pass == 1 ? spare : result;
            for (int bin = 0, total = 0; bin < BINS; ++bin) {
                const int size = starts[pass][bin];
                starts[pass][bin] = total, total += size;
            }
            for (int i = 0; i < count; ++i) to[starts[pass][digit(from[i], pass)]++] = from[i];
        }
    }
}

}  // namespace dpt
