// The signal of a spectrum behind several materials, and its cotangents.
// T is the storage type and C the type of the arithmetic. `table` is (energies, materials).

namespace dpt {

// Four registers of pixels, so that four exponentials hide one another's latency.
template <class C> constexpr int PACKET = 4 * LANES<C>;
template <class C> using Packet = Vec<C, PACKET<C>>;

// Each material's path for a packet of pixels, scaled so that transmission is a power of two.
template <class C> struct PacketPaths {
    Packet<C> scaled[SIMD_MATERIALS];

    template <class T> DPT_INLINE void read(const T* paths, int materials, i64 pixels, i64 first, i64 count) {
        for (int m = 0; m < materials; ++m)
            scaled[m] = load_up_to<C, PACKET<C>>(paths + m * pixels + first, count) * C(-LOG2_E);
    }

    DPT_INLINE Packet<C> transmitted(const C* attenuation, int materials) const {
        Packet<C> exponent = scaled[0] * attenuation[0];
#pragma clang loop unroll(disable)
        for (int m = 1; m < materials; ++m) exponent += scaled[m] * attenuation[m];
        return power_of_two(exponent);
    }
};

// Writes the signal or, when `seeds` are given, the cotangent of the paths. Returns false on overflow.
template <class T, class C>
bool detect_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& paths, const wp::array_t<T>& photons,
                 const wp::array_t<C>& table, const wp::array_t<C>& response, const wp::array_t<T>& seeds,
                 bool accumulate, const wp::array_t<T>& out) {
    const int energies = table.shape[0], materials = table.shape[1];
    const i64 pixels = paths.shape[0] / materials;
    PacketPaths<C> packet;
    bool finite = true;
    for (i64 start; (start = take_job(ticket) * PIXELS_PER_JOB) < pixels;)
        for (i64 first = start, end = lesser(start + PIXELS_PER_JOB, pixels); first < end; first += PACKET<C>) {
            const i64 count = end - first;
            packet.read(paths.data, materials, pixels, first, count);
            if (!seeds.data) {
                Packet<C> signal = 0;
                for (int e = 0; e < energies; ++e)
                    signal += packet.transmitted(table.data + e * materials, materials) *
                              (C(photons.data[e]) * response.data[e]);
                finite &= store_up_to(out.data + first, count, signal);
                continue;
            }
            Packet<C> slopes[SIMD_MATERIALS];
            for (int m = 0; m < materials; ++m) slopes[m] = 0;
            for (int e = 0; e < energies; ++e) {
                const C* attenuation = table.data + e * materials;
                const Packet<C> share =
                    packet.transmitted(attenuation, materials) * (C(photons.data[e]) * response.data[e]);
#pragma clang loop unroll(disable)
                for (int m = 0; m < materials; ++m) slopes[m] -= share * attenuation[m];
            }
            const Packet<C> seed = load_up_to<C, PACKET<C>>(seeds.data + first, count);
            for (int m = 0; m < materials; ++m)
                finite &= store_up_to(out.data + m * pixels + first, count, seed * slopes[m], accumulate);
        }
    return finite;
}

// out[e * stripes + stripe] is the cotangent of photons[e] from the runs of pixels stripe, stripe + stripes, ...
template <class T, class C>
void photon_stripe_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& paths, const wp::array_t<C>& table,
                        const wp::array_t<C>& response, const wp::array_t<T>& seeds, i64 stripes,
                        const wp::array_t<double>& out) {
    // A run stays in the first cache while the energies pass over it, and pays for one sum across lanes.
    constexpr int RUN = 8;
    const int energies = table.shape[0], materials = table.shape[1];
    const i64 pixels = seeds.shape[0];
    PacketPaths<C> packets[RUN];
    Packet<C> seed[RUN];
    for (i64 stripe; (stripe = take_job(ticket)) < stripes;) {
        for (int e = 0; e < energies; ++e) out.data[e * stripes + stripe] = 0;
        for (i64 start = stripe * RUN * PACKET<C>; start < pixels; start += stripes * RUN * PACKET<C>) {
            int filled = 0;
            for (i64 first = start; filled < RUN && first < pixels; ++filled, first += PACKET<C>) {
                packets[filled].read(paths.data, materials, pixels, first, pixels - first);
                seed[filled] = load_up_to<C, PACKET<C>>(seeds.data + first, pixels - first);
            }
            for (int e = 0; e < energies; ++e) {
                Packet<C> sums = 0;
                for (int p = 0; p < filled; ++p)
                    sums += packets[p].transmitted(table.data + e * materials, materials) * seed[p];
                const auto half = sums.lo + sums.hi;
                const auto quarter = half.lo + half.hi;
                double sum = 0;
                for (int lane = 0; lane < LANES<C>; ++lane) sum += quarter[lane];
                out.data[e * stripes + stripe] += sum * response.data[e];
            }
        }
    }
}

}  // namespace dpt
