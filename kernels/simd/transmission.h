// signal = beam * exp(-L) and its cotangents, in FP64 vectors whatever the storage type.

namespace dpt {

constexpr int WIDE = LANES<double>;

// exp(-L / 2). Applied twice, it keeps a bright beam's signal where exp(-L) alone would underflow.
template <class T> DPT_INLINE Vec<double> half_transmitted(const T* depths, i64 count) {
    return power_of_two(load_up_to<double, WIDE>(depths, count) * (-0.5 * LOG2_E));
}

// Writes the signal or, when `seeds` are given, the cotangent of the depths. Returns false on overflow.
template <class T>
bool transmit_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& depths, const wp::array_t<T>& beam,
                   double scale, const wp::array_t<T>& seeds, bool accumulate, const wp::array_t<T>& out) {
    const i64 total = depths.shape[0];
    const bool uniform = beam.shape[0] == 1;
    const i64 period = uniform ? total : beam.shape[0];
    const i64 jobs_per_period = (period + RAYS_PER_JOB - 1) / RAYS_PER_JOB;
    bool finite = true;
    for (i64 job; (job = take_job(ticket)) < jobs_per_period * (total / period);) {
        const i64 start = job / jobs_per_period * period, first = job % jobs_per_period * RAYS_PER_JOB;
        const i64 end = lesser(first + RAYS_PER_JOB, period);
        for (i64 pixel = first; pixel < end; pixel += WIDE) {
            const i64 ray = start + pixel, count = end - pixel;
            const Vec<double> half = half_transmitted(depths.data + ray, count);
            const Vec<double> open =
                uniform ? Vec<double>(scale * beam.data[0]) : load_up_to<double, WIDE>(beam.data + pixel, count);
            const Vec<double> rest = seeds.data ? -load_up_to<double, WIDE>(seeds.data + ray, count) * half : half;
            finite &= store_up_to(out.data + ray, count, open * half * rest, accumulate);
        }
    }
    return finite;
}

// out[stripe] is the sum of seed * exp(-L) over the rays stripe, stripe + stripes, ...
template <class T>
void beam_stripe_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& depths, const wp::array_t<T>& seeds,
                      i64 stripes, const wp::array_t<double>& out) {
    const i64 total = depths.shape[0];
    for (i64 first; (first = take_job(ticket) * STRIPES_PER_JOB) < stripes;)
        for (i64 start = 0; start < total; start += stripes) {
            const i64 end = lesser(lesser(first + STRIPES_PER_JOB, stripes), total - start);
            for (i64 stripe = first; stripe < end; stripe += WIDE) {
                const i64 ray = start + stripe, count = end - stripe;
                const Vec<double> half = half_transmitted(depths.data + ray, count);
                const Vec<double> seed = load_up_to<double, WIDE>(seeds.data + ray, count);
                store_up_to(out.data + stripe, count, seed * half * half, start > 0);
            }
        }
}

}  // namespace dpt
