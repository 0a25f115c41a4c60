// Looks for values that are not finite or are too low, at the speed of memory.

namespace dpt {

template <class T> bool all_in_range(const T* values, i64 count, T least) {
    constexpr int N = LANES<T>;
    constexpr T infinity = __builtin_inf();
    auto good = Vec<T>(0) == 0;
    i64 i = 0;
    for (; i + N <= count; i += N) {
        const Vec<T> x = load<N>(values + i);
        good &= (x >= least) & (abs(x) < infinity);
    }
    for (; i < count; ++i)
        if (!(values[i] >= least && abs(values[i]) < infinity)) return false;
    return all(good);
}

template <class T>
bool scan_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& values, double least, i64 job_size) {
    const i64 count = values.shape[0];
    for (i64 first; (first = take_job(ticket) * job_size) < count;)
        if (!all_in_range(values.data + first, lesser(job_size, count - first), T(least))) return false;
    return true;
}

}  // namespace dpt
