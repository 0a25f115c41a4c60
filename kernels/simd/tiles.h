// Cutting views, and lists of explicit rays, into tiles, and tiles into packets.

namespace dpt {

template <class T, int N> DPT_INLINE Vec<T, N> lane_numbers() {
    Vec<T, N> numbers;
    for (int lane = 0; lane < N; ++lane) numbers[lane] = lane;
    return numbers;
}

// A rectangle of one view's pixels, or a run of explicit rays in their sorted order.
struct Tile {
    int view, number, row, column, rows, columns;
    const u64* order;  // for explicit rays; the low half of each entry is a ray's number
    // How the packets lie. `Pixels` describes the usual way, in which the columns of a short strip share packets. Combs
    // need a column or a row each, and in other scatters no lane should add where the one before is still storing.
    enum { DOWN_COLUMNS, A_COLUMN_EACH, ALONG_ROWS, EVERY_FOURTH } packing;

    int packets(int lanes) const {
        if (packing == A_COLUMN_EACH) return (rows + lanes - 1) / lanes * columns;
        return packing == DOWN_COLUMNS ? (rows * columns + lanes - 1) / lanes : rows * packets_in_row(lanes);
    }
    int packets_in_row(int lanes) const { return (columns + lanes - 1) / lanes; }
};

// How each view is cut into tiles. Explicit rays are cut into runs, in the order of ray_order.h.
struct Tiling {
    int rows, columns, down, across, views;
    const u64* order;

    template <class Task>
    Tiling(const Scene& scene, const Task& task)
        : rows(task.tile[0]),
          columns(task.tile[1]),
          down((scene.rows - 1) / rows + 1),
          across((scene.columns - 1) / columns + 1),
          views(scene.view_count),
          order(scene.explicit_rays ? reinterpret_cast<const u64*>(task.order.data) : nullptr) {}

    i64 count() const { return i64(down) * across * views; }

    // A band of rows is done in every view before the next band, since an orbit's bands share voxels.
    Tile operator()(const Scene& scene, i64 job) const {
        return at(scene, int(job / across % views), int(job / across / views), int(job % across));
    }

    Tile at(const Scene& scene, int view, int y, int x) const {
        return {view,
                y * across + x,
                y * rows,
                x * columns,
                lesser(rows, scene.rows - y * rows),
                lesser(columns, scene.columns - x * columns),
                order,
                Tile::DOWN_COLUMNS};
    }
};

// The pixels of one packet. Packets run down the columns of strips of N rows, so that one packet finds
// most of its voxels where the last left them, in the first cache. Lanes beyond the tile are not `present`.
template <int N> struct Pixels {
    using D = Vec<double, N>;
    D row, column;
    Mask<double, N> present;
    Vec<int, N> ray;
    bool explicit_rays;

    DPT_INLINE Pixels(const Scene& scene, const Tile& tile, int packet) : explicit_rays(tile.order) {
        const D lane = lane_numbers<double, N>();
        if (tile.packing == Tile::DOWN_COLUMNS) {
            const int top = packet / tile.columns * N, height = lesser(N, tile.rows - top);
            present = lane + double(packet % tile.columns * N) < double(height * tile.columns);
            const D number = present ? lane + double(packet % tile.columns * N) : 0.0;
            column = floor((number + 0.5) * (1.0 / height)), row = number - column * double(height) + double(top);
        } else if (tile.packing == Tile::A_COLUMN_EACH) {
            row = lane + double(packet / tile.columns * N), column = packet % tile.columns;
            present = row < double(tile.rows), row = present ? row : 0.0;
        } else {
            const int in_row = tile.packets_in_row(N), place = packet % in_row;
            const int group = tile.packing == Tile::ALONG_ROWS ? place : place & ~3;
            const int stride = tile.packing == Tile::ALONG_ROWS ? 1 : lesser(in_row - group, 4);
            column = lane * double(stride) + double(group * N + place - group), row = packet / in_row;
            present = column < double(tile.columns), column = present ? column : 0.0;
        }
        row += double(tile.row), column += double(tile.column);
        ray = convert<int>((row + double(tile.view) * scene.rows) * double(scene.columns) + column);
        if (explicit_rays)
            for (int lane = 0; lane < N; ++lane) ray[lane] = int(tile.order[ray[lane]]);
    }

    DPT_INLINE Places<D> locate(const Beam& beam) const {
        if (explicit_rays) return beam.read_rays(ray);
        const Place<D> at = beam.locate_pixels(row, column);
        return {at, at};
    }
};

// False only if `major` is the major axis of none of the tile's rays.
inline bool may_lead(const Beam& beam, const Tile& tile, int major) {
    constexpr double MARGIN = 1 + 1e-9;
    if (tile.order) {
        for (int i = 0; i < tile.columns; ++i) {
            const Place<double> at = beam.read_direction(int(tile.order[tile.column + i]));
            const auto reach = [&](int axis) { return abs(beam.direction[axis % 3](at)); };
            const double own = reach(major) * MARGIN, rival = greater(reach(major + 1), reach(major + 2));
            // A ray that is not finite must reach the axis that reports it.
            if (!(rival > own && rival < INFINITE)) return true;
        }
        return false;
    }
    // An axis that beats `major` at all four corners does so throughout a flat tile.
    using D = Vec<double, 4>;
    const Place<D> corners = beam.locate_pixels(D{0, 0, 1, 1} * double(tile.rows - 1) + double(tile.row),
                                                D{0, 1, 0, 1} * double(tile.columns - 1) + double(tile.column));
    // A curved tile strays from its chord by at most the sagitta.
    const double arc = (tile.columns - 1) * beam.pitch, sagitta = arc * arc * abs(beam.curvature) / 8;
    const auto stray = [&](int axis) {
        const double* term = beam.direction[axis].term;
        return beam.curvature == 0 ? 0 : sagitta * (abs(term[1]) / beam.pitch + abs(term[3]));
    };
    const D own = abs(beam.direction[major](corners)) * MARGIN + stray(major);
    for (int other = 0; other < 3; ++other) {
        const D rival = beam.direction[other](corners), needed = own + stray(other);
        if (all(rival > needed) || all(-rival > needed)) return false;
    }
    return true;
}

}  // namespace dpt
