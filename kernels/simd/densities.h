// CT numbers to the density of one basis material, in one pass.

namespace dpt {

// With r = max(1 + HU / 1000, 0), water is max(min(r, fade * (all_bone - r)), 0), and the output is
// of_water * water + of_rest * (r - water). Returns false if a CT number is not finite.
template <class T>
bool density_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& hu, float all_bone, float fade,
                  float of_water, float of_rest, const wp::array_t<float>& out, i64 job_size) {
    constexpr int N = 2 * LANES<float>;
    using V = Vec<float, N>;
    const i64 voxels = hu.shape[0];
    // Stays zero unless it meets NaN or an infinity.
    V probe = 0;
    for (i64 start; (start = take_job(ticket) * job_size) < voxels;)
        for (i64 first = start, end = lesser(start + job_size, voxels); first < end; first += N) {
            const V number = load_up_to<float, N>(hu.data + first, end - first);
            probe += number * 0.0f;
            const V relative = greater((number + 1000.0f) / 1000.0f, V(0));
            const V water = greater(lesser(relative, fade * (all_bone - relative)), V(0));
            store_up_to(out.data + first, end - first, of_water * water + of_rest * (relative - water));
        }
    return all(probe == 0);
}

}  // namespace dpt
