// Correlates the edge directions of rendered images with those of a measured one, at every shift.
// The maths is that of kernels/shifts.py.

namespace dpt::shifts {

// The height of `out` is a multiple of SHIFT_ROWS, and its width is a whole number of vectors.
// Edges are listed in runs, which leaves out the empty background and keeps the sums in registers.
inline void correlate(const wp::array_t<wp::int64>& ticket, const wp::array_t<float>& depths,
                      const wp::array_t<float>& measured, float floor, const wp::array_t<float>& out) {
    constexpr int N = LANES<float>, RUN = 256;
    using V = Vec<float>;
    const int rows = depths.shape[1], columns = depths.shape[2], height = out.shape[1], width = out.shape[2];
    const i64 pitch = measured.shape[2], plane = measured.shape[1] * pitch;
    struct Edge {
        i64 place;
        float down, up;
    } edges[RUN];

    for (i64 image; (image = take_job(ticket)) < depths.shape[0];) {
        float* scores = out.data + image * height * width;
        __builtin_memset(scores, 0, sizeof(float) * height * width);
        int count = 0;
        const auto add_edges = [&] {
            for (int y = 0; y < height; y += SHIFT_ROWS)
                for (int x = 0; x < width; x += N) {
                    V sums[SHIFT_ROWS][2] = {};
                    for (int e = 0; e < count; ++e) {
                        const float* under = measured.data + edges[e].place + y * pitch + x;
#pragma unroll
                        for (int k = 0; k < SHIFT_ROWS; ++k) {
                            sums[k][0] += edges[e].down * load<N>(under + k * pitch);
                            sums[k][1] += edges[e].up * load<N>(under + k * pitch + plane);
                        }
                    }
                    for (int k = 0; k < SHIFT_ROWS; ++k) {
                        float* to = scores + (y + k) * width + x;
                        store(to, load<N>(to) + sums[k][0] + sums[k][1]);
                    }
                }
            count = 0;
        };
        for (int r = 0; r + 1 < rows; ++r)
            for (int c = 0; c + 1 < columns; ++c) {
                const float* p = depths.data + (image * rows + r) * columns + c;
                const float down = p[columns + 1] - p[0], up = p[1] - p[columns];
                if (down == 0 && up == 0) continue;
                const float scale = 1 / __builtin_sqrtf(down * down + up * up + floor);
                edges[count++] = {r * pitch + c, down * scale, up * scale};
                if (count == RUN) add_edges();
            }
        add_edges();
    }
}

}  // namespace dpt::shifts
