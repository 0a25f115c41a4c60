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
    DPT_INLINE bool write(const Pixels<N>& pixels, const Chords<N>& chords, Vec<double, N> values) const {
        values += chords.zero_or_nan;
        for (int lane = 0; lane < N; ++lane) {
            if (!chords.owned[lane]) continue;
            if (single) single[pixels.ray[lane]] = float(values[lane]);
            else wide[pixels.ray[lane]] = values[lane];
        }
        return all(~chords.owned | (abs(values) <= (single ? double(__FLT_MAX__) : __DBL_MAX__)));
    }
};

struct DepthClient {
    RayValues depths;
    bool finite = true;

    template <class... Unused> DPT_INLINE void begin(const Unused&...) {}

    template <int N, class D>
    DPT_INLINE void end(const Pixels<N>& pixels, const Beam&, const Axes&, const Chords<N>& chords,
                        const Integral<D>& sum) {
        finite &= depths.write(pixels, chords, sum.value * chords.mm_per_step);
    }
};

// Differentiates one tile.
template <int N, class Task> struct DerivativeClient {
    using D = Vec<double, N>;
    const Scene& scene;
    const Task& task;
    int view;
    RayValues seeds{task.seeds32, task.seeds64}, values{task.out_values32, task.out_values64};
    bool finite = true;
    D pose_sums[12] = {}, view_sums[12] = {};

    template <class Action> DPT_INLINE void begin(const Pixels<N>& pixels, Chords<N>& chords, D, Action&) {
        if (values.given()) return;
        chords.hit &= seeds.read(pixels) != 0;
        chords.length = chords.hit ? chords.length : D(0);
    }

    DPT_INLINE void end(const Pixels<N>& pixels, const Beam& beam, const Axes& axes, const Chords<N>& chords,
                        const Integral<D>& sum) {
        const RayGradient<N> gradient(scene, axes, chords, sum);
        const D seed = seeds.given() ? seeds.read(pixels) : D(1);
        const auto counts = chords.owned & (seed != 0) & (chords.hit | (chords.zero_or_nan != 0));
        const Places<D> at = pixels.locate(beam);
        // The gradient is in the object frame, and the ray and `by_start` are in the world.
        D start[3], direction[3], of_start[3], of_direction[3], by_start[3], by_pose[12], by_view[12] = {};
        for (int i = 0; i < 3; ++i) {
            start[i] = beam.world_start[i](at.start), direction[i] = beam.world_direction[i](at.direction);
            of_start[i] = counts ? seed * gradient.start[i] : D(0);
            of_direction[i] = counts ? seed * gradient.direction[i] : D(0);
        }
        for (int i = 0; i < 3; ++i) {
            for (int j = 0; j < 3; ++j) by_pose[3 * i + j] = start[i] * of_start[j] + direction[i] * of_direction[j];
            by_start[i] = dot(beam.pose + 3 * i, of_start), by_pose[9 + i] = -by_start[i];
        }
        D value = sum.value * chords.mm_per_step;
        if (task.out_view_sums.data || task.d_views.data || scene.explicit_rays) {
            // Unlike a pose, a view can change the ray's length.
            const D stretch = (counts & (value != 0)) ? seed * value / dot(direction, direction) : D(0);
            for (int i = 0; i < 3; ++i) {
                const D by_direction = dot(beam.pose + 3 * i, of_direction) + stretch * direction[i];
                by_view[i] = beam.parallel ? by_direction : by_start[i] - by_direction;
                by_view[3 + i] = beam.parallel ? by_start[i] : by_direction;
            }
            beam.differentiate_steps(at.start, pixels.column, by_view + 3, by_view + 6, by_view + 9);
        }
        if (task.out_pose_sums.data)
            for (int k = 0; k < 12; ++k) pose_sums[k] += by_pose[k];
        if (task.out_view_sums.data)
            for (int k = 0; k < 12; ++k) view_sums[k] += by_view[k];
        if (task.out_six.data) {
            D local[6] = {};
            if (!scene.explicit_rays) add_local_gradient(beam.pose, by_pose, local);
            write_six(pixels, chords, scene.explicit_rays ? by_view : local);
        }
        if (!seeds.given()) value = follow(task.d_pose, by_pose) + follow(task.d_views, by_view);
        if (values.given()) finite &= values.write(pixels, chords, value);
    }

    static void add_up_lanes(const D* sums, double* out) {
        for (int k = 0; k < 12; ++k) {
            out[k] = 0;
            for (int lane = 0; lane < N; ++lane) out[k] += sums[k][lane];
        }
    }

private:
    // The change along twelve tangents, which are given once, or once per view, or not at all.
    __attribute__((noinline)) D follow(const wp::array_t<double>& tangents, const D* partials) const {
        D change = 0;
        const i64 first = tangents.shape[0] > 12 ? 12 * i64(view) : 0;
        for (int k = 0; tangents.data && k < 12; ++k) change += partials[k] * tangents.data[first + k];
        return change;
    }

    static DPT_INLINE void add_local_gradient(const double* rotation, const D* partials, D* local) {
        for (int k = 0; k < 3; ++k)
            for (int i = 0; i < 3; ++i) {
                local[k] += rotation[3 * i + k] * partials[9 + i];
                local[3 + k] += cross(partials + 3 * i, rotation + 3 * i, k);
            }
    }

    __attribute__((noinline)) void write_six(const Pixels<N>& pixels, const Chords<N>& chords, const D* six) {
#pragma nounroll
        for (int lane = 0; lane < N; ++lane) {
            if (!chords.owned[lane]) continue;
            double* to = task.out_six.data + 6 * i64(pixels.ray[lane]);
            for (int k = 0; k < 6; ++k) {
                const double value = reinterpret_cast<const double*>(six + k)[lane];
                to[k] = scene.explicit_rays ? to[k] + value : value;
                finite &= abs(to[k]) < INFINITE;
            }
        }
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
DPT_INLINE bool is_cancelled(const Ticket& ticket) {
    return __atomic_load_n(ticket.data, __ATOMIC_RELAXED) >= i64(1) << 61;
}

// Neighbouring tiles share voxels, so a thread takes them in runs, which shrink so that all end together.
template <class Work>
DPT_INLINE void each_tile(const Ticket& ticket, const Scene& scene, const Tiling& tiling, Work work) {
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

// Each of these takes the `Task` of kernels/projection/task.py, and returns whether all was finite.

template <class Rule, class R, class LabelSums = NoLabels, class Task>
bool project_tiles(const Ticket& ticket, const Scene& scene, const Tiling& tiling, const Task& task) {
    const Voxels voxels(task.mu32.data, task.mu16.data, VoxelMap(task.mapping));
    auto& traversal = *new (ticket) Traversal<Rule, Gather<R, false>, Voxels, LabelSums>(scene, voxels);
    traversal.labels.prepare(task);
    DepthClient client{{task.out_values32, task.out_values64}};
    each_tile(ticket, scene, tiling, [&](const Tile& tile) { traversal.gather(tile, client); });
    return client.finite;
}

template <class Rule, class R, class Task>
bool label_tiles(const Ticket& ticket, const Scene& scene, const Tiling& tiling, const Task& task) {
    return project_tiles<Rule, R, Labels<R>>(ticket, scene, tiling, task);
}

template <class Rule, class R, class Task>
bool differentiate_tiles(const Ticket& ticket, const Scene& scene, const Tiling& tiling, const Task& task) {
    auto& traversal = *new (ticket) Traversal<Rule, Gather<R, true>, Voxels>(scene, Voxels(task.mu32.data));
    bool finite = true;
    each_tile(ticket, scene, tiling, [&](const Tile& tile) {
        DerivativeClient<LANES<R>, Task> client{scene, task, tile.view};
        traversal.gather(tile, client);
        finite &= client.finite;
        const i64 leaf = 12 * (i64(tile.view) * tiling.down * tiling.across + tile.number);
        if (task.out_pose_sums.data) client.add_up_lanes(client.pose_sums, task.out_pose_sums.data + leaf);
        if (task.out_view_sums.data) client.add_up_lanes(client.view_sums, task.out_view_sums.data + leaf);
    });
    return finite;
}

// Threads would race if they shared voxels, so each job owns a run of slabs along `major` and takes every
// tile through them.
template <class Rule, class R, class Sum, class Task>
bool scatter_tiles(const Ticket& ticket, const Scene& scene, const Tiling& tiling, const Task& task) {
    Sum* out_mu = sizeof(Sum) == 4 ? (Sum*)task.out_values32.data : (Sum*)task.out_values64.data;
    auto& traversal = *new (ticket) Traversal<Rule, Scatter<R>, Sum*>(scene, out_mu);
    const int major = task.major, jobs = int(ticket.data[1]);
    const Axes axes(scene, major);
    const i64 size = scene.size[major], slabs = (size - 1 - Rule::FIRST) / Rule::THICKNESS + 1;
    const auto boundary = [&](i64 job) {
        return int(clamp(Rule::FIRST + slabs * job / jobs * Rule::THICKNESS, i64(0), size));
    };
    // Neighbouring views share voxels, so a strip of this many tiles is done in every view before the next.
    const int abreast = greater(64 / tiling.columns, 1);
    VolumeClient client{{task.seeds32, task.seeds64}};
    for (i64 job; (job = take_job(ticket)) < jobs;) {
        const Owned owned = {boundary(job), boundary(job + 1) - 1};
        if (owned.low > owned.high) continue;
        for (int y = 0; y < tiling.down; ++y)
            for (int first = 0; first < tiling.across; first += abreast) {
                for (int view = 0; view < tiling.views; ++view)
                    for (int x = first; x < lesser(first + abreast, tiling.across) && !is_cancelled(ticket); ++x)
                        traversal.scatter(tiling.at(scene, view, y, x), axes, owned, client);
                traversal.cross_slabs(axes, owned);
            }
    }
    return client.finite;
}

}  // namespace dpt
