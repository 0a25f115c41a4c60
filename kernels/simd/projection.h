// The projector's outputs, as clients of the traversal.

namespace dpt {

// One number per ray, in whichever of the two precisions was given.
struct RayValues {
    float* single;
    double* wide;

    RayValues(const wp::array_t<float>& single, const wp::array_t<double>& wide)
        : single(single.data), wide(wide.data) {}

    bool given() const { return single || wide; }

    template <int N> DPT_INLINE Vec<double, N> read(const Pixels<N>& pixels) const {
        Vec<double, N> values;
        for (int lane = 0; lane < N; ++lane) values[lane] = single ? single[pixels.ray[lane]] : wide[pixels.ray[lane]];
        return values;
    }

    // Returns whether all that was stored is finite.
    template <int N>
    DPT_INLINE bool write_depths(const Pixels<N>& pixels, const Chords<N>& chords, Vec<double, N> integral) const {
        const Vec<double, N> depth = integral * chords.mm_per_step + chords.zero_or_nan;
        for (int lane = 0; lane < N; ++lane) {
            if (!chords.owned[lane]) continue;
            if (single) single[pixels.ray[lane]] = float(depth[lane]);
            else wide[pixels.ray[lane]] = depth[lane];
        }
        return all(~chords.owned | (abs(depth) <= (single ? double(__FLT_MAX__) : __DBL_MAX__)));
    }
};

struct DepthClient {
    RayValues depths;
    bool finite = true;

    template <class... Unused> DPT_INLINE void begin(const Unused&...) {}

    template <int N, class D>
    DPT_INLINE void end(const Pixels<N>& pixels, const Beam&, const Axes&, const Chords<N>& chords,
                        const Integral<D>& sum) {
        finite &= depths.write_depths(pixels, chords, sum.value);
    }
};

// Sums the twelve partials, or with a `jacobian` writes six local derivatives per ray, and the depths if given.
template <int N> struct PoseClient {
    using D = Vec<double, N>;
    const Scene& scene;
    RayValues seeds, depths;
    double* jacobian;
    bool finite = true;
    D partials[12] = {};

    template <class Action> DPT_INLINE void begin(const Pixels<N>& pixels, Chords<N>& chords, D, Action&) {
        if (depths.given()) return;
        chords.hit &= seeds.read(pixels) != 0;
        chords.length = chords.hit ? chords.length : D(0);
    }

    DPT_INLINE void end(const Pixels<N>& pixels, const Beam& beam, const Axes& axes, const Chords<N>& chords,
                        const Integral<D>& sum) {
        const RayGradient<N> gradient(scene, axes, chords, sum);
        const D seed = seeds.read(pixels);
        const auto counts = chords.owned & (seed != 0) & (chords.hit | (chords.zero_or_nan != 0));
        D start[3], direction[3], by_start[3], by_direction[3], by_translation[3] = {};
        for (int i = 0; i < 3; ++i) {
            start[i] = beam.world_start[i](pixels.row, pixels.column);
            direction[i] = beam.world_direction[i](pixels.row, pixels.column);
            by_start[i] = counts ? seed * gradient.start[i] : D(0);
            by_direction[i] = counts ? seed * gradient.direction[i] : D(0);
        }
        D twelve[12];
        for (int i = 0; i < 3; ++i) {
            for (int j = 0; j < 3; ++j) {
                twelve[3 * i + j] = start[i] * by_start[j] + direction[i] * by_direction[j];
                by_translation[i] -= beam.pose[3 * i + j] * by_start[j];
            }
            twelve[9 + i] = by_translation[i];
        }
        if (jacobian) write_local(pixels, beam.pose, chords, twelve);
        else
            for (int k = 0; k < 12; ++k) partials[k] += twelve[k];
        if (depths.given()) finite &= depths.write_depths(pixels, chords, sum.value);
    }

private:
    DPT_INLINE void write_local(const Pixels<N>& pixels, const double* rotation, const Chords<N>& chords,
                                const D (&twelve)[12]) {
        D local[6] = {};
        for (int k = 0; k < 3; ++k) {
            const int p = (k + 1) % 3, q = (k + 2) % 3;
            for (int i = 0; i < 3; ++i) {
                local[k] += rotation[3 * i + k] * twelve[9 + i];
                local[3 + k] += rotation[3 * i + q] * twelve[3 * i + p] - rotation[3 * i + p] * twelve[3 * i + q];
            }
        }
        for (int k = 0; k < 6; ++k) finite &= all(~chords.owned | (abs(local[k]) < INFINITE));
        for (int lane = 0; lane < N; ++lane)
            if (chords.owned[lane])
                for (int k = 0; k < 6; ++k) jacobian[6 * i64(pixels.ray[lane]) + k] = local[k][lane];
    }
};

struct VolumeClient {
    RayValues seeds;
    bool finite = true;

    template <int N, class D, class R>
    DPT_INLINE void begin(const Pixels<N>& pixels, Chords<N>& chords, D weight, Scatter<R>& action) {
        const D seed = seeds.read(pixels);
        finite &= all(chords.zero_or_nan == 0);
        chords.hit &= seed != 0;
        chords.length = chords.hit ? chords.length : D(0);
        action.seed = convert<R>(chords.hit ? seed * weight : D(0));
    }

    template <class... Unused> DPT_INLINE void end(const Unused&...) {}
};

// Ctrl-C sets the ticket beyond any job's number.
DPT_INLINE bool is_cancelled(const wp::array_t<wp::int64>& ticket) {
    return __atomic_load_n(ticket.data, __ATOMIC_RELAXED) >= i64(1) << 61;
}

// Neighbouring tiles share voxels, so a thread takes them in runs, which shrink so that all end together.
template <class Work>
DPT_INLINE void each_tile(const wp::array_t<wp::int64>& ticket, const Scene& scene, const Tiling& tiling, Work work) {
    const i64 count = tiling.count(), workers = ticket.data[1];
    for (;;) {
        const i64 run =
            1 + (count - lesser(i64(__atomic_load_n(ticket.data, __ATOMIC_RELAXED)), count)) / (4 * workers);
        const i64 first = __atomic_fetch_add(ticket.data, run, __ATOMIC_RELAXED);
        if (first >= count) return;
        for (i64 job = first; job < lesser(first + run, count) && !is_cancelled(ticket); ++job)
            work(tiling(scene, job));
    }
}

// Each of these returns whether all was finite.

template <class Rule, class R>
bool project_tiles(const wp::array_t<wp::int64>& ticket, const Scene& scene, wp::vec2i tile_shape,
                   const Voxels& voxels, RayValues depths) {
    Traversal<Rule, Gather<R, false>, Voxels> traversal(scene, voxels);
    DepthClient client{depths};
    each_tile(ticket, scene, Tiling(scene, tile_shape), [&](const Tile& tile) { traversal.run(tile, client); });
    return client.finite;
}

template <class Rule, class R>
bool differentiate_tiles(const wp::array_t<wp::int64>& ticket, const Scene& scene, wp::vec2i tile_shape,
                         const float* mu, RayValues seeds, RayValues depths, double* jacobian, double* partials) {
    Traversal<Rule, Gather<R, true>, Voxels> traversal(scene, Voxels(mu));
    const Tiling tiling(scene, tile_shape);
    bool finite = true;
    each_tile(ticket, scene, tiling, [&](const Tile& tile) {
        PoseClient<LANES<R>> client{scene, seeds, depths, jacobian};
        traversal.run(tile, client);
        finite &= client.finite;
        if (jacobian) return;
        double* sums = partials + 12 * (i64(tile.view) * tiling.down * tiling.across + tile.number);
        for (int k = 0; k < 12; ++k) {
            sums[k] = 0;
            for (int lane = 0; lane < LANES<R>; ++lane) sums[k] += client.partials[k][lane];
        }
    });
    return finite;
}

// Threads would race if they shared voxels, so each job owns a run of slabs along `major` and takes every
// tile through them.
template <class Rule, class R, class Sum>
bool scatter_tiles(const wp::array_t<wp::int64>& ticket, const Scene& scene, wp::vec2i tile_shape, RayValues seeds,
                   int major, int jobs, Sum* out_mu) {
    Traversal<Rule, Scatter<R>, Sum*> traversal(scene, out_mu);
    const Tiling tiling(scene, tile_shape);
    const i64 size = scene.size[major], slabs = (size - 1 - Rule::FIRST) / Rule::THICKNESS + 1;
    const auto boundary = [&](i64 job) {
        return int(clamp(Rule::FIRST + slabs * job / jobs * Rule::THICKNESS, i64(0), size));
    };
    VolumeClient client{seeds};
    for (i64 job; (job = take_job(ticket)) < jobs;) {
        const Owned owned = {boundary(job), boundary(job + 1) - 1};
        if (owned.low > owned.high) continue;
        for (i64 number = 0; number < tiling.count() && !is_cancelled(ticket); ++number) {
            const Tile tile = tiling(scene, number);
            traversal.run(Beam(scene, tile.view), tile, major, owned, client);
        }
    }
    return client.finite;
}

}  // namespace dpt
