// Packets of rays in FP64: clipping them to chords, and from sums along a chord back to its ray.
//
// A ray is described along its major axis m, the one on which it crosses most voxels. The lateral axes
// are a and b. The chord starts at its end with the lower m, and t is the distance from there along m.

namespace dpt {

template <class V> DPT_INLINE V ceil(V x) { return __builtin_elementwise_ceil(x); }

constexpr int M = 0, A = 1, B = 2;

// The grid's axes in the order m, a, b. Unless x is the major axis it is a, so that a is contiguous.
struct Axes {
    int name[3], size[3], stride[3];

    Axes(const Scene& scene, int major) : name{major, major == 0 ? 1 : 0, major == 2 ? 1 : 2} {
        const int strides[3] = {1, scene.size[0], scene.size[0] * scene.size[1]};
        for (int i = 0; i < 3; ++i) size[i] = scene.size[name[i]], stride[i] = strides[name[i]];
    }
};

template <int N> struct Chords {
    using D = Vec<double, N>;
    using Mask = dpt::Mask<double, N>;

    // One end: its ray parameter, and the axis of the face that clips it, or -1.
    struct End {
        D s, face;
    };

    Mask owned;  // the rays whose major axis is this one
    Mask hit;    // those of them that cross the grid
    D direction[3], low[3], slope[3], length, high_m;
    D mm_per_step;
    D zero_or_nan;  // NaN when the ray is not finite
    End ends[2];

    Chords() = default;
    DPT_INLINE Chords(const Beam& beam, const Axes& axes, const Places<D>& at) {
        D xyz[3], start[3], world_square = 0;
        for (int i = 0; i < 3; ++i) {
            xyz[i] = beam.direction[i](at.direction);
            const D world = beam.world_direction[i](at.direction);
            world_square += world * world;
        }
        const Mask y_beats_x = abs(xyz[1]) > abs(xyz[0]) * TIE;
        const Mask z_wins = abs(xyz[2]) > (y_beats_x ? abs(xyz[1]) : abs(xyz[0])) * TIE;
        owned = axes.name[M] == 2 ? z_wins : axes.name[M] == 1 ? y_beats_x & ~z_wins : ~y_beats_x & ~z_wins;

        End near = {beam.parallel ? -INFINITE : 0.0, -1}, far = {beam.parallel ? INFINITE : 1.0, -1};
        D inverse_m;
        zero_or_nan = 0;
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            start[i] = beam.start[axes.name[i]](at.start);
            direction[i] = xyz[axes.name[i]];
            zero_or_nan += (start[i] + direction[i]) * 0.0;
            const Mask flat = abs(direction[i]) <= abs(direction[M]) * PARALLEL;
            direction[i] = flat ? D(0) : direction[i];
            const D inverse = 1.0 / direction[i], below = -0.5 - start[i], above = (axes.size[i] - 0.5) - start[i];
            const D reach = ((below <= 0) & (above >= 0)) ? D(INFINITE) : D(-INFINITE);
            const D enter = flat ? -reach : lesser(below * inverse, above * inverse);
            const D leave = flat ? reach : greater(below * inverse, above * inverse);
            near = {greater(enter, near.s), enter > near.s ? D(i) : near.face};
            far = {lesser(leave, far.s), leave < far.s ? D(i) : far.face};
            if (i == M) inverse_m = inverse;
        }
        const Mask rising = direction[M] > 0;
        ends[0] = {rising ? near.s : far.s, rising ? near.face : far.face};
        ends[1] = {rising ? far.s : near.s, rising ? far.face : near.face};
        length = (far.s - near.s) * abs(direction[M]);
        hit = owned & (length > SHORTEST) & (zero_or_nan == 0) & (abs(inverse_m) < INFINITE);
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            low[i] = clamp(start[i] + ends[0].s * direction[i], D(-0.5), D(axes.size[i] - 0.5));
            slope[i] = hit ? direction[i] * inverse_m : D(0);
        }
        // Ends on the major faces are set exactly, so that Joseph's end pieces are then empty.
        const D top = axes.size[M] - 0.5;
        low[M] = ends[0].face == M ? D(-0.5) : low[M];
        length = hit ? lesser(length, D(axes.size[M])) : D(0);
        high_m = ends[1].face == M ? top : lesser(low[M] + length, top);
        mm_per_step = hit ? sqrt(world_square) * abs(inverse_m) : D(0);
    }
};

// The integral J over t, and its derivatives.
template <class D> struct Integral {
    D value;
    D lateral[3], lateral_moment[3];  // the sums of grad f and of t grad f; only a and b are read
    D slide[2];                       // for moving each end along the ray, per unit of m
};

// The derivatives of the depth with respect to a ray's start and direction in the object frame, at a fixed length.
template <int N> struct RayGradient {
    using D = Vec<double, N>;
    D start[3], direction[3];

    DPT_INLINE RayGradient(const Scene& scene, const Axes& axes, const Chords<N>& chords, const Integral<D>& sum) {
        const D inverse_m = 1.0 / chords.direction[M];
        D by_start[3] = {}, by_direction[3] = {};
        by_direction[M] = -sum.value * inverse_m;
        for (int i = A; i <= B; ++i) {
            by_start[i] = sum.lateral[i];
            by_direction[i] = chords.ends[0].s * sum.lateral[i] + sum.lateral_moment[i] * inverse_m;
            by_start[M] -= chords.slope[i] * by_start[i];
            by_direction[M] -= chords.slope[i] * by_direction[i];
        }
        for (int e = 0; e < 2; ++e) {
            const auto& end = chords.ends[e];
            const D along = end.face == M ? D(0) : sum.slide[e];
            const D across = sum.slide[e] / (end.face == A ? chords.slope[A] : chords.slope[B]);
            for (int i = 0; i < 3; ++i) {
                const D push = i == M ? along : end.face == i ? -across : D(0);
                by_start[i] += push;
                by_direction[i] += end.s * push;
            }
        }
        for (int j = 0; j < 3; ++j) {
            D from = 0, along = 0;
            for (int i = 0; i < 3; ++i) {
                from += by_start[i] * scene.to_index[axes.name[i]][j];
                along += by_direction[i] * scene.to_index[axes.name[i]][j];
            }
            start[j] = (chords.hit ? from * chords.mm_per_step : D(0)) + chords.zero_or_nan;
            direction[j] = chords.hit ? along * chords.mm_per_step : D(0);
        }
    }
};

}  // namespace dpt
