// The one traversal of the simd projector: a tile of rays marches through the volume slab by slab.

namespace dpt {

using Ticket = wp::array_t<wp::int64>;

// With more voxels than this for each sample, copying a brick costs more than reading the volume.
constexpr int MOST_VOXELS_PER_SAMPLE = 24;
// A scatter takes the tiles of several views at once, so that they share the cost of adding a brick to the volume.
constexpr int SCATTERED_RAYS = 8192;
// A larger brick that tiles share would not stay in the second cache.
constexpr int MOST_SHARED_VOXELS = 48000;

// A thread's working state. It is too large for the stacks of some threads, so `new (ticket)` puts it in scratch.
template <class Rule, class Action, class Volume, class LabelSums = NoLabels> class Traversal {
    using R = typename Action::Real;
    using V = Vec<R>;
    static constexpr int N = LANES<R>;
    using D = Vec<double, N>;

    static constexpr int IN_TILE = TILE_RAYS / N, PACKETS = Action::WRITES ? SCATTERED_RAYS / N : IN_TILE;
    static constexpr bool HAS_COLUMNS = __is_same(Rule, Joseph) && __is_same(Action, Gather<float, false>);
    static constexpr bool HAS_COMBS = __is_same(Rule, Joseph) && __is_same(Action, Scatter<float>);

    const Scene& scene;
    const Volume volume;
    Chords<N> traced[IN_TILE];
    Packet<R> packets[PACKETS];
    Action actions[PACKETS];
    int tiles = 0, starts[PACKETS + 1] = {};  // the first packet of each tile
    V first = 1e30, last = -1e30;             // the reach of all packets along m
    Brick<typename Action::Stored> brick;
    Prefetcher prefetcher;
    Column columns[IN_TILE];
    bool in_columns;  // whether the tile's packets take the path of columns.h
    ColumnBrick column_brick;
    alignas(64) float column_memory[2][HAS_COLUMNS ? BRICK_BYTES / sizeof(float) : 1];
    Comb combs[PACKETS];
    CombFit fit;
    CombBrick comb_brick;

    // The voxels that some packets read in a slab, and how many of the packets read any.
    struct Footprint {
        Box box;
        int packets;

        bool dense(i64 per = MOST_VOXELS_PER_SAMPLE) const { return box.voxels() <= per * packets * N * box.count(M); }
    };

public:
    LabelSums labels;

    Traversal(const Scene& scene, Volume volume) : scene(scene), volume(volume) {}

    static void* operator new(decltype(sizeof 0), const Ticket& ticket) {
        static_assert(sizeof(Traversal) <= SCRATCH_BYTES);
        return (void*)__atomic_fetch_add(ticket.data + 2, SCRATCH_BYTES, __ATOMIC_RELAXED);
    }

    // Gathers along a tile's rays. The client has two calls:
    //   begin(pixels, chords, weight, action) may drop rays from `chords.hit`, and seeds the action;
    //   end(pixels, beam, axes, chords, integral) takes the result.
    template <class Client> void gather(const Tile& tile, Client& client) {
        const Beam beam(scene, tile.view);
#pragma nounroll
        for (int major = 0; major < 3; ++major) {
            if (!may_lead(beam, tile, major)) continue;
            const Axes axes(scene, major);
            const Owned owned = {0, axes.size[M] - 1};
            trace(beam, tile, axes, client);
            cross_slabs(axes, owned);
            finish(beam, tile, axes, owned, 0, client);
        }
    }

    // Scatters those of a tile's rays that have the major axis of `axes`. Some may wait for `cross_slabs`.
    template <class Client> void scatter(Tile tile, const Axes& axes, Owned owned, Client& client) {
        const Beam beam(scene, tile.view);
        if (!may_lead(beam, tile, axes.name[M])) return;
        // With this many rows, a tile is no wider than those of a full strip.
        if (HAS_COMBS && 3 * scene.rows > 2 * TILE_ROWS) tile.packing = Tile::A_COLUMN_EACH;
        else if (!tile.order && tile.rows < TILE_ROWS && tile.rows % N)
            tile.packing = HAS_COMBS ? Tile::ALONG_ROWS : Tile::EVERY_FOURTH;
        if (starts[tiles] + tile.packets(N) > PACKETS) cross_slabs(axes, owned);
        trace(beam, tile, axes, client);
        finish(beam, tile, axes, owned, starts[tiles - 1], client);
    }

    // Marches all that has been traced. Slabs lie at fixed planes, so the order of a voxel's sums does not depend on
    // who owns it.
    void cross_slabs(const Axes& axes, Owned owned) {
        const R least = __builtin_reduce_min(first), most = __builtin_reduce_max(last);
        if (least <= most) {
            const int from = greater(int(floor(least)), owned.low - Rule::EXTRA_PLANES);
            const int low = int(from - (i64(from) - Rule::FIRST) % Rule::THICKNESS);
            const int to = lesser(int(floor(most)), owned.high);
            if constexpr (HAS_COMBS) comb_brick = {brick, fit, axes};
            if constexpr (Action::WRITES) scatter_slabs(axes, low, to, owned);
            else gather_slabs(axes, low, to, owned);
        }
        tiles = 0, first = 1e30, last = -1e30, fit = {};
    }

private:
    template <class Client> void trace(const Beam& beam, const Tile& tile, const Axes& axes, Client& client) {
        const int start = starts[tiles], count = tile.packets(N);
        starts[++tiles] = start + count;
        in_columns = HAS_COLUMNS && tile.rows % N == 0 && Column::suits(beam, axes);
        for (int i = 0; i < count; ++i) {
            const Pixels<N> pixels(scene, tile, i);
            const Places<D> at = pixels.locate(beam);
            Chords<N>& chords = traced[i] = {beam, axes, at};
            chords.owned &= pixels.present, chords.hit &= pixels.present;
            Action& action = actions[start + i] = {};
            client.begin(pixels, chords, chords.mm_per_step * Rule::weight(chords, scene.samples), action);
            Packet<R>& p = packets[start + i];
            for (int k = 0; k < 3; ++k) p.low[k] = convert<R>(chords.low[k]);
            for (int k = 0; k < 3; ++k) p.exact_low[k] = chords.low[k], p.exact_slope[k] = chords.slope[k];
            p.slope_a = convert<R>(chords.slope[A]), p.slope_b = convert<R>(chords.slope[B]);
            Rule::prepare(p, chords, scene.samples);
            first = lesser(first, p.first), last = greater(last, p.last);
            if constexpr (HAS_COMBS) combs[start + i] = fit.add(p);
            if (HAS_COLUMNS && in_columns) {
                columns[i] = {beam, axes, {at.start.u[0], at.start.v[0], at.start.w[0]}};
                const R from = __builtin_reduce_min(p.first), to = __builtin_reduce_max(p.last);
                in_columns = from > to || (columns[i].fits(from) && columns[i].fits(to));
            }
        }
    }

    template <class Client>
    void finish(const Beam& beam, const Tile& tile, const Axes& axes, Owned owned, int start, Client& client) {
        const VolumeField<R, Volume> field{volume, axes, owned};
        for (int i = 0; i < tile.packets(N); ++i) {
            const Pixels<N> pixels(scene, tile, i);
            const Chords<N>& chords = traced[i];
            if (!any(chords.owned)) continue;
            const D weight = Rule::weight(chords, scene.samples);
            Integral<D> sum = {};
            Rule::ends(packets[start + i], chords, field, actions[start + i], weight, sum.slide);
            if constexpr (!Action::WRITES) {
                sum.value = weight * convert<double>(actions[i].value);
                for (int k = A; k <= B; ++k) {
                    sum.lateral[k] = weight * convert<double>(actions[i].gradient[k]);
                    sum.lateral_moment[k] = weight * convert<double>(actions[i].moment[k]);
                }
            }
            client.end(pixels, beam, axes, chords, sum);
            labels.template finish<Rule>(scene, tile, axes, i, packets[i], chords);
        }
    }

    void gather_slabs(const Axes& axes, i64 low, int to, Owned owned) {
        const int count = starts[1];
        Footprint next = footprint(axes, 0, count, int(low));
        column_brick.box.high[M] = -1;
        for (; low <= to; low += Rule::THICKNESS) {
            const Footprint current = next;
            prefetcher = {};
            if (low + Rule::THICKNESS <= to) {
                next = footprint(axes, 0, count, int(low) + Rule::THICKNESS);
                // In columns the prefetch also steps during the copy.
                const int steps = in_columns ? 3 * count : count;
                // Along x a slab's rows are only a cache line long, and memory is quicker to give two at once.
                // Under dense rays the tile before has fetched most of them.
                const int slabs = axes.name[M] == 0 && !next.dense(1) ? 2 : 1;
                Box ahead = next.box;
                ahead.high[M] += (slabs - 1) * Rule::THICKNESS;
                if (next.packets > 0 && next.dense() && (low - Rule::FIRST) / Rule::THICKNESS % slabs == 0)
                    prefetcher = {volume, axes, ahead, steps};
            }
            cross(axes, 0, count, current, owned);
            if (current.packets > 0) labels.template cross<Rule>(axes, packets, count, current.box, current.dense());
        }
    }

    // Tiles share a brick while that is smaller than two would be.
    void scatter_slabs(const Axes& axes, i64 low, int to, Owned owned) {
        for (; low <= to; low += Rule::THICKNESS) {
            Footprint shared = {};
            for (int tile = 0, begin = 0; tile <= tiles; ++tile) {
                const Footprint own = footprint(axes, starts[tile], starts[lesser(tile + 1, tiles)], int(low));
                if (own.packets == 0 && tile < tiles) continue;
                const Box both = shared.box.joined(own.box);
                if (shared.packets && own.packets && both.voxels() <= shared.box.voxels() + own.box.voxels() &&
                    both.voxels() <= MOST_SHARED_VOXELS) {
                    shared = {both, shared.packets + own.packets};
                    continue;
                }
                prefetcher = {};
                if (shared.packets && shared.dense()) prefetcher = {volume, axes, shared.box, shared.packets};
                cross(axes, begin, starts[tile], shared, owned);
                shared = own, begin = starts[tile];
            }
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
            if (in_columns && print.dense() && cross_in_columns(axes, begin, end, print)) return;
        if constexpr (HAS_COMBS)
            if (comb_brick.suits() && print.dense() && comb_brick.lay_out(print.box, axes)) {
                comb_brick.march(packets + begin, combs + begin, actions + begin, end - begin, prefetcher);
                return comb_brick.add_to(volume, axes, owned);
            }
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
    //
    // Along x, a slab's rows are as long as a cache line, but NumPy's arrays seldom start on one. Where copying sets
    // the pace, a brick therefore ends where the lines do, and so holds the first planes of the next slab too.
    __attribute__((noinline)) bool cross_in_columns(const Axes& axes, int begin, int end, const Footprint& print) {
        const Box slab = print.box;
        const ColumnBrick before = column_brick, whole(column_memory[0], slab);
        if (!whole.fits(axes)) return false;
        Box box = slab;
        const int lead = -u64(volume.bytes) % 64 / sizeof(float);
        if (lead && !volume.is_int16 && axes.name[M] == 0 && axes.size[M] % MOST_PLANES == 0 && !print.dense(2) &&
            end - begin == starts[1]) {
            const Footprint lines = footprint(axes, begin, end, slab.low[M] + lead);
            if (lines.packets) box = before.box.high[M] + 1 == lines.box.low[M] ? lines.box : slab.joined(lines.box);
        }
        const bool spare = box.low[M] > slab.low[M] && before.values < column_memory[1];
        column_brick = {column_memory[spare], box};
        if (!column_brick.fits(axes)) column_brick = whole;
        if (volume.is_int16) column_brick.fill<short>(volume, axes, prefetcher);
        else column_brick.fill<float>(volume, axes, prefetcher);
        // What the march derives from a local copy is worked out once for all the packets.
        const ColumnBrick copy = column_brick;
        const bool begun = copy.box.low[M] > slab.low[M] && before.filled;
        for (int i = begin; i < end && (begun || copy.filled); ++i) {
            prefetcher.step();
            const V first = packets[i].first, last = packets[i].last;
            const V sum = begun ? before.march(columns[i], first, last, slab, 0) : 0;
            actions[i].value += copy.march(columns[i], first, last, slab, sum);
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
