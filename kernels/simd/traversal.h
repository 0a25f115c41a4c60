// The one traversal of the simd projector: a tile of rays marches through the volume slab by slab.

namespace dpt {

// With more voxels than this for each sample, copying a brick costs more than reading the volume.
constexpr int MOST_VOXELS_PER_SAMPLE = 24;

// A thread's working state. It lives on the stack and takes under 1 MB.
template <class Rule, class Action, class Volume> class Traversal {
    using R = typename Action::Real;
    using V = Vec<R>;
    static constexpr int N = LANES<R>;
    using D = Vec<double, N>;

    const Scene& scene;
    const Volume volume;
    Chords<N> traced[TILE_RAYS / N];
    Packet<R> packets[TILE_RAYS / N];
    Action actions[TILE_RAYS / N];
    Brick<typename Action::Stored> brick;
    Prefetcher prefetcher;
    static constexpr bool HAS_COLUMNS = __is_same(Rule, Joseph) && __is_same(Action, Gather<float, false>);
    Column columns[TILE_RAYS / N];
    bool in_columns;  // whether the tile's packets take the path of columns.h

    // The voxels that some packets read in a slab, and how many of the packets read any.
    struct Footprint {
        Box box;
        int packets;

        bool dense() const { return box.voxels() <= i64(MOST_VOXELS_PER_SAMPLE) * packets * N * box.count(M); }
    };

public:
    Traversal(const Scene& scene, Volume volume) : scene(scene), volume(volume) {}

    // Runs the tile's rays whose major axis is `major`. The client has two calls:
    //   begin(pixels, chords, weight, action) may drop rays from `chords.hit`, and seeds the action;
    //   end(pixels, beam, axes, chords, integral) takes the result.
    template <class Client> void run(const Beam& beam, const Tile& tile, int major, Owned owned, Client& client) {
        if (!may_lead(beam, tile, major)) return;
        const Axes axes(scene, major);
        const int count = (tile.rows * tile.columns + N - 1) / N;
        V first = 1e30, last = -1e30;
        in_columns = HAS_COLUMNS && tile.rows % N == 0 && Column::suits(beam, axes);
        for (int i = 0; i < count; ++i) {
            const Pixels<N> pixels(scene, tile, i);
            const Places<D> at = pixels.locate(beam);
            Chords<N>& chords = traced[i] = {beam, axes, at};
            chords.owned &= pixels.present, chords.hit &= pixels.present;
            actions[i] = {};
            client.begin(pixels, chords, chords.mm_per_step * Rule::weight(chords, scene.samples), actions[i]);
            Packet<R>& p = packets[i];
            for (int k = 0; k < 3; ++k) p.low[k] = convert<R>(chords.low[k]);
            for (int k = 0; k < 3; ++k) p.exact_low[k] = chords.low[k], p.exact_slope[k] = chords.slope[k];
            p.slope_a = convert<R>(chords.slope[A]), p.slope_b = convert<R>(chords.slope[B]);
            Rule::prepare(p, chords, scene.samples);
            first = lesser(first, p.first), last = greater(last, p.last);
            if (HAS_COLUMNS && in_columns) {
                columns[i] = {beam, axes, {at.start.u[0], at.start.v[0], at.start.w[0]}};
                const R from = __builtin_reduce_min(p.first), to = __builtin_reduce_max(p.last);
                in_columns = from > to || (columns[i].fits(from) && columns[i].fits(to));
            }
        }
        const R from = __builtin_reduce_min(first), to = __builtin_reduce_max(last);
        if (from <= to)
            cross_slabs(axes, count, greater(int(floor(from)), owned.low - Rule::EXTRA_PLANES),
                        lesser(int(floor(to)), owned.high), owned);

        for (int i = 0; i < count; ++i) {
            const Pixels<N> pixels(scene, tile, i);
            const Chords<N>& chords = traced[i];
            if (!any(chords.owned)) continue;
            const D weight = Rule::weight(chords, scene.samples);
            Integral<D> sum = {};
            Rule::ends(packets[i], chords, VolumeField<R, Volume>{volume, axes, owned}, actions[i], weight, sum.slide);
            if constexpr (!Action::WRITES) {
                sum.value = weight * convert<double>(actions[i].value);
                for (int k = A; k <= B; ++k) {
                    sum.lateral[k] = weight * convert<double>(actions[i].gradient[k]);
                    sum.lateral_moment[k] = weight * convert<double>(actions[i].moment[k]);
                }
            }
            client.end(pixels, beam, axes, chords, sum);
        }
    }

    template <class Client> void run(const Tile& tile, Client& client) {
        const Beam beam(scene, tile.view);
#pragma nounroll
        for (int major = 0; major < 3; ++major) run(beam, tile, major, {0, scene.size[major] - 1}, client);
    }

private:
    // Slabs lie at fixed planes, so the order of a voxel's sums does not depend on who owns it.
    void cross_slabs(const Axes& axes, int count, int from, int to, Owned owned) {
        if (from > to) return;
        i64 low = from - (i64(from) - Rule::FIRST) % Rule::THICKNESS;
        Footprint next = footprint(axes, 0, count, int(low));
        for (; low <= to; low += Rule::THICKNESS) {
            const Footprint current = next;
            prefetcher = {};
            if (low + Rule::THICKNESS <= to) {
                next = footprint(axes, 0, count, int(low) + Rule::THICKNESS);
                // In columns the prefetch also steps during the copy.
                const int steps = in_columns ? 3 * count : count;
                if (next.packets > 0 && next.dense()) prefetcher = {volume, axes, next.box, steps};
            }
            cross(axes, 0, count, current, owned);
        }
    }

    __attribute__((noinline)) Footprint footprint(const Axes& axes, int begin, int end, int low) const {
        const int high = int(lesser(i64(low) + Rule::THICKNESS, i64(axes.size[M]))) - 1;
        V least[3] = {0, 1e30, 1e30}, most[3] = {0, -1e30, -1e30};
        int live_packets = 0;
        for (int i = begin; i < end; ++i) {
            const Packet<R>& p = packets[i];
            const Span<R> part = Rule::span(p, low, high);
            live_packets += any(part.live);
            for (int k = A; k <= B; ++k) {
                const V slope = k == A ? p.slope_a : p.slope_b;
                const V x = p.low[k] + part.from * slope, y = p.low[k] + part.to * slope;
                least[k] = lesser(part.live ? lesser(x, y) : V(1e30), least[k]);
                most[k] = greater(part.live ? greater(x, y) : V(-1e30), most[k]);
            }
        }
        Footprint result = {{{low}, {high + Rule::EXTRA_PLANES}}, live_packets};
        for (int k = A; k <= B; ++k) {
            // The margin covers the rounding of positions.
            const R top = R(axes.size[k] - 1);
            result.box.low[k] = int(clamp(floor(__builtin_reduce_min(least[k]) - R(0.01)), R(-1), top));
            result.box.high[k] = int(clamp(floor(__builtin_reduce_max(most[k]) + R(0.01)), R(-1), top)) + 1;
        }
        return result;
    }

    void cross(const Axes& axes, int begin, int end, const Footprint& print, Owned owned) {
        if (print.packets == 0) return;
        if constexpr (HAS_COLUMNS)
            if (in_columns && print.dense() && cross_in_columns(axes, begin, end, print.box)) return;
        const int low = print.box.low[M], high = print.box.high[M] - Rule::EXTRA_PLANES;
        if (!print.dense() || (end - begin == 1 && !brick.lay_out(print.box))) {
            march(VolumeField<R, Volume>{volume, axes, owned}, begin, end, low, high);
        } else if (!brick.lay_out(print.box)) {
            const int middle = (begin + end) / 2;
            cross(axes, begin, middle, footprint(axes, begin, middle, low), owned);
            cross(axes, middle, end, footprint(axes, middle, end, low), owned);
        } else if constexpr (Action::WRITES) {
            brick.clear();
            march(BrickField<R, R>(brick), begin, end, low, high);
            brick.add_to(volume, axes, owned);
        } else if (fill_brick(brick, volume, axes)) {
            march(BrickField<R, float>(brick), begin, end, low, high);
        }
    }

    // Returns false, having done nothing, if the box does not fit.
    __attribute__((noinline)) bool cross_in_columns(const Axes& axes, int begin, int end, const Box& box) {
        const ColumnBrick copy(brick, box);
        if (!copy.fits(axes)) return false;
        if (volume.is_int16 ? copy.fill<short>(volume, axes, prefetcher) : copy.fill<float>(volume, axes, prefetcher))
            for (int i = begin; i < end; ++i) {
                prefetcher.step();
                actions[i].value += copy.march(columns[i], packets[i].first, packets[i].last);
            }
        return true;
    }

    template <class Field>
    __attribute__((noinline)) void march(const Field& source, int begin, int end, int low, int high) {
        // Local copies cannot alias the stores of a scatter, so they stay in registers.
        const Field field = source;
        for (int i = begin; i < end; ++i) {
            prefetcher.step();
            // A tile's packets do not fit the first cache. Measured: asking for the next one only slows a scatter.
            for (u64 byte = 0; !Action::WRITES && byte < sizeof(Packet<R>); byte += 64)
                __builtin_prefetch((char*)(packets + i + 1) + byte);
            const Packet<R> packet = packets[i];
            Action part = actions[i].fresh();
            Rule::march(packet, low, high, field, part);
            actions[i].absorb(part);
        }
    }
};

}  // namespace dpt
