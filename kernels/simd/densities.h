// Converts and checks stored voxels in one pass.

namespace dpt {

// Returns whether every stored value is finite.
template <class T>
bool convert_jobs(const wp::array_t<wp::int64>& ticket, const wp::array_t<T>& stored, VoxelMap map,
                  const wp::array_t<float>& out) {
    constexpr int N = 2 * LANES<float>;
    using V = Vec<float, N>;
    const i64 voxels = stored.shape[0];
    // Stays zero unless it meets NaN or an infinity.
    V probe = 0;
    for (i64 start; (start = take_job(ticket) * VOXELS_PER_JOB) < voxels;)
        for (i64 first = start, end = lesser(start + VOXELS_PER_JOB, voxels); first < end; first += N) {
            const V values = load_up_to<float, N>(stored.data + first, end - first);
            probe += values * 0.0f;
            store_up_to(out.data + first, end - first, map(values));
        }
    return all(probe == 0);
}

}  // namespace dpt
