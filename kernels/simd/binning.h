// Means of blocks of stored voxels, taken after their conversion, in one pass over the volume.

namespace dpt {

// A job is a row of blocks. Blocks that overhang the volume are filled up with zeros.
// Returns whether every stored value is finite.
template <class T>
bool bin_jobs(const wp::array_t<wp::int64>& ticket, const T* stored, wp::vec3i sizes, wp::vec3i factors, VoxelMap map,
              float* out) {
    constexpr int N = 2 * LANES<float>;
    using V = Vec<float, N>;
    const auto count_blocks = [&](int axis) { return (sizes[axis] - 1) / factors[axis] + 1; };
    const float share = 1 / (float(factors[0]) * factors[1] * factors[2]);
    // Stays zero unless it meets NaN or an infinity.
    V probe = 0;
    for (i64 job; (job = take_job(ticket)) < i64(count_blocks(1)) * count_blocks(2);) {
        const int top = job % count_blocks(1) * factors[1], front = job / count_blocks(1) * factors[2];
        float* block = out + job * count_blocks(0);
        float sum = 0;
        for (int x = 0, filled = 0; x < sizes[0]; x += N) {
            V sums = 0;
            for (i64 z = front; z < lesser(front + factors[2], sizes[2]); ++z)
                for (int y = top; y < lesser(top + factors[1], sizes[1]); ++y) {
                    const V values = load_up_to<float, N>(stored + (z * sizes[1] + y) * sizes[0] + x, sizes[0] - x);
                    probe += values * 0.0f, sums += map(values);
                }
            float columns[N];
            store(columns, sums * share);
#pragma clang loop unroll(disable)
            for (int lane = 0; lane < lesser(N, sizes[0] - x); ++lane) {
                *block = sum += columns[lane];
                if (++filled == factors[0]) ++block, filled = 0, sum = 0;
            }
        }
    }
    return all(probe == 0);
}

}  // namespace dpt
