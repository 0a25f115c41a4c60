// The normal equations of patch correlation. The maths is that of kernels/patches.py, which passes in the constants.
//
// A pixel is one vector of eight channels: rendered depth, measured depth and six pose derivatives. Patches
// overlap by half, so products are summed once in cells, and each patch adds up four cells.

#pragma clang diagnostic ignored "-Wpsabi"

namespace dpt::patches {

using Channels = Vec<float, 8>;

constexpr int MOVING = 0, FIXED = 1, POSE = 2;
constexpr int SPAN = (BLOCK + 1) * MAX_CELL + 1;

struct Images {
    const float* depths;
    const double* jacobian;
    const float* targets;
    const float* weights;
    const float* floors;
    int count, rows, columns, cell;
    float sharpness;
};

// Weighted sums of the two diagonal differences, and of their products.
struct Moments {
    Channels products[8], down, up;
    float weight;
};

struct Totals {
    Channels curvature[6], gradient;
    float score, correlation, support;
};

struct Block {
    Channels pixels[SPAN][SPAN];
    float weights[SPAN][SPAN];
    Moments cells[BLOCK + 1][BLOCK + 1];

    // False when nothing was rendered here.
    bool read(const Images& in, i64 first, int rows, int columns) {
        bool rendered = false;
        for (int r = 0; r < rows; ++r)
            for (int c = 0; c < columns; ++c) rendered |= in.depths[first + i64(r) * in.columns + c] != 0;
        if (!rendered) return false;
        for (int r = 0; r < rows; ++r)
            for (int c = 0; c < columns; ++c) {
                const i64 p = first + i64(r) * in.columns + c;
                const auto low = convert<float>(load<2>(in.jacobian + 6 * p));
                const auto high = convert<float>(load<4>(in.jacobian + 6 * p + 2));
                pixels[r][c] = Channels{in.depths[p], in.targets[p], low.x, low.y, high.x, high.y, high.z, high.w};
                weights[r][c] = in.weights[p];
            }
        return true;
    }

    DPT_INLINE Moments cell_at(int row, int column, int side) const {
        Moments sum = {};
        for (int r = row; r < row + side; ++r)
            for (int c = column; c < column + side; ++c) {
                const float w =
                    lesser(lesser(weights[r][c], weights[r][c + 1]), lesser(weights[r + 1][c], weights[r + 1][c + 1]));
                const Channels down = pixels[r + 1][c + 1] - pixels[r][c], up = pixels[r][c + 1] - pixels[r + 1][c];
                const Channels weighted_down = w * down, weighted_up = w * up;
#pragma unroll
                for (int k = 0; k < 8; ++k) sum.products[k] += weighted_down * down[k] + weighted_up * up[k];
                sum.down += weighted_down, sum.up += weighted_up, sum.weight += w;
            }
        return sum;
    }

    DPT_INLINE void add_patch(const Images& in, int y, int x, Totals& totals) const {
        const Moments &a = cells[y][x], &b = cells[y][x + 1], &c = cells[y + 1][x], &d = cells[y + 1][x + 1];
        const float weight = a.weight + b.weight + c.weight + d.weight;
        if (!(weight > 0)) return;
        const float inverse = 1 / weight;
        const Channels down = (a.down + b.down + c.down + d.down) * inverse, up = (a.up + b.up + c.up + d.up) * inverse;
        Channels covariance[8];
#pragma unroll
        for (int k = 0; k < 8; ++k)
            covariance[k] =
                (a.products[k] + b.products[k] + c.products[k] + d.products[k]) * inverse - down * down[k] - up * up[k];

        const float moving = greater(covariance[MOVING][MOVING], 0.0f), fixed = greater(covariance[FIXED][FIXED], 0.0f);
        const float per_moving = 1 / (moving + in.floors[MOVING]),
                    scale = __builtin_sqrtf(per_moving / (fixed + in.floors[FIXED]));
        const float most = __builtin_sqrtf(moving * fixed) * scale;
        const float correlation = clamp(covariance[MOVING][FIXED] * scale, -most, most);
        const float share = weight / (4 * in.cell * in.cell), boost = 1 / (1 - in.sharpness * correlation);
        const float influence = share * boost * boost;
        totals.score += share * correlation * boost;
        totals.correlation += share * correlation;
        totals.support += share * most;
        const Channels along = covariance[MOVING] * per_moving;
        totals.gradient += influence * scale * (covariance[FIXED] - covariance[MOVING][FIXED] * along);
        const float factor = influence * per_moving * greater(correlation, float(MIN_CORRELATION) * most);
#pragma unroll
        for (int k = 0; k < 6; ++k)
            totals.curvature[k] += factor * (covariance[POSE + k] - along * covariance[MOVING][POSE + k]);
    }
};

// Writes SUMS numbers for each block of BLOCK x BLOCK patches.
inline void sum_blocks(const wp::array_t<wp::int64>& ticket, const Images in, double* out) {
    const int patch_rows = (in.rows - 1) / in.cell - 1, patch_columns = (in.columns - 1) / in.cell - 1;
    const int down = (patch_rows - 1) / BLOCK + 1, across = (patch_columns - 1) / BLOCK + 1;
    Block block;
    for (i64 job; (job = take_job(ticket)) < i64(in.count) * down * across;) {
        const i64 image = job / (down * across);
        const int top = int(job / across % down) * BLOCK, left = int(job % across) * BLOCK;
        const int rows = lesser(BLOCK, patch_rows - top), columns = lesser(BLOCK, patch_columns - left);
        const i64 first = (image * in.rows + top * in.cell) * in.columns + left * in.cell;
        Totals totals = {};
        if (block.read(in, first, (rows + 1) * in.cell + 1, (columns + 1) * in.cell + 1)) {
            for (int y = 0; y <= rows; ++y)
                for (int x = 0; x <= columns; ++x) block.cells[y][x] = block.cell_at(y * in.cell, x * in.cell, in.cell);
            for (int y = 0; y < rows; ++y)
                for (int x = 0; x < columns; ++x) block.add_patch(in, y, x, totals);
        }
        double* sums = out + SUMS * job;
        sums[SCORE] = totals.score, sums[CORRELATION] = totals.correlation, sums[SUPPORT] = totals.support;
        for (int i = 0; i < 6; ++i) {
            sums[GRADIENT_START + i] = totals.gradient[POSE + i];
            for (int j = 0; j < 6; ++j) sums[CURVATURE_START + 6 * i + j] = totals.curvature[i][POSE + j];
        }
    }
}

}  // namespace dpt::patches
