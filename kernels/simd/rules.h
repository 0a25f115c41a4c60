// The three integration rules. Each marches a packet through one slab of planes along the major axis.

namespace dpt {

// A packet's chords. Which samples lie in a slab is decided in the marching precision, and where they are in FP64.
template <class R> struct Packet {
    using V = Vec<R>;
    using D = Vec<double, LANES<R>>;
    V low[3], slope_a, slope_b;
    V first, last;  // the rule's reach along m; idle lanes have first > last
    V step, per_step, steps;
    D exact_low[3], exact_slope[3], exact_step;
};

// The point at distance t on each chord, counted from a corner near it. Samples are placed from here, because
// FP32 coordinates counted from the corner of a long grid would be off by more than the tolerance.
template <class R> struct Anchor {
    using V = Vec<R>;
    V t, corner[3], at[3], slope_a, slope_b;

    template <class Field, class D>
    DPT_INLINE Anchor(const Packet<R>& p, const Field& field, D distance)
        : t(convert<R>(distance)), slope_a(p.slope_a), slope_b(p.slope_b) {
#pragma unroll
        for (int i = 0; i < 3; ++i) {
            const D position = i == M ? p.exact_low[M] + distance : p.exact_low[i] + distance * p.exact_slope[i];
            const D nearby = field.corner_near(i, position);
            corner[i] = convert<R>(nearby), at[i] = convert<R>(position - nearby);
        }
    }
};

// The part of each chord that has samples in a slab.
template <class R> struct Span {
    Vec<R> from, to;
    Mask<R> live;
};

// The rules locate a batch of samples before they read any. One loop that did both would be a chain of
// latencies too long for the processor to overlap.
constexpr int BATCH = MOST_PLANES;

template <class R, class Field> struct Sample {
    typename Field::Cell cell;
    Node<Vec<R>> node;

    Sample() = default;
    DPT_INLINE Sample(const Anchor<R>& from, const Field& field, int first_cell, int last_cell, Vec<R> onward) {
        using V = Vec<R>;
        // Rounding may put a sample a hair outside the slab that counted it.
        const V least = R(first_cell) - from.corner[M], most = R(last_cell) - from.corner[M];
        const V m = clamp(from.at[M] + onward, least, most + 1), plane = lesser(floor(m), most);
        const V a = from.at[A] + onward * from.slope_a, b = from.at[B] + onward * from.slope_b;
        cell = field.cell(from.corner, plane, floor(a), floor(b));
        node = {from.t + onward, {m - plane, a - floor(a), b - floor(b)}};
    }

    template <class Action>
    DPT_INLINE void visit(const Field& field, Action& action, Vec<R> weight, Mask<R> live) const {
        const Node<Vec<R>> nodes[1] = {node};
        action.in_cell(field, cell, nodes, weight, live);
    }
};

// What the rules that sample inside cells share. A slab is 15 cells, so its brick is 16 planes.
struct CellRule {
    static constexpr int FIRST = -1, THICKNESS = MOST_PLANES - 1, EXTRA_PLANES = 1;

    template <class R, int N> static DPT_INLINE void reach(Packet<R>& p, const Chords<N>& chords) {
        // The margin covers the rounding of t.
        p.first = convert<R>(chords.hit ? chords.low[M] - 0.01 : 1e30);
        p.last = convert<R>(chords.hit ? chords.high_m + 0.01 : -1e30);
    }

    // Sliding an end stretches the samples evenly (midpoint), or changes an exact integral in the same way.
    template <class R, int N, class Field, class Action, class D>
    static DPT_INLINE void ends(const Packet<R>&, const Chords<N>& chords, const Field&, Action& action,
                                D weight, D (&slide)[2]) {
        if constexpr (Action::GRADIENT) {
            const auto along = [&](const Vec<R>(&sums)[3]) {
                return convert<double>(sums[M]) + chords.slope[A] * convert<double>(sums[A]) +
                       chords.slope[B] * convert<double>(sums[B]);
            };
            slide[1] = weight * (convert<double>(action.value) + along(action.moment)) / chords.length;
            slide[0] = weight * along(action.gradient) - slide[1];
        }
    }
};

struct Midpoint : CellRule {
    template <int N> static DPT_INLINE Vec<double, N> weight(const Chords<N>& chords, int samples) {
        return chords.length / double(samples);
    }

    template <class R, int N> static DPT_INLINE void prepare(Packet<R>& p, const Chords<N>& chords, int samples) {
        reach(p, chords);
        p.exact_step = weight(chords, samples), p.step = convert<R>(p.exact_step);
        p.per_step = convert<R>(chords.hit ? double(samples) / chords.length : 0.0);
        p.steps = convert<R>(chords.hit ? Vec<double, N>(samples) : 0.0);
    }

    // Two slabs compute their common bound in the same way, so every sample is counted once.
    template <class R> static DPT_INLINE Vec<R> samples_before(const Packet<R>& p, int plane) {
        return clamp(ceil((R(plane) - p.low[M]) * p.per_step - R(0.5)), Vec<R>(0), p.steps);
    }

    template <class R> static DPT_INLINE Span<R> span(const Packet<R>& p, int low, int high) {
        const Vec<R> begin = samples_before(p, low), end = samples_before(p, high + 1);
        return {(begin + R(0.5)) * p.step, (end - R(0.5)) * p.step, end > begin};
    }

    template <class R, class Field, class Action>
    static DPT_INLINE void march(const Packet<R>& p, int low, int high, const Field& field, Action& action) {
        const Vec<R> begin = samples_before(p, low), end = samples_before(p, high + 1);
        const Anchor<R> anchor(p, field, (convert<double>(begin) + 0.5) * p.exact_step);
        Vec<R> located = 0, visited = begin;
        for (int left = __builtin_reduce_max(convert<int>(end - begin)); left > 0; left -= 2 * BATCH) {
            Sample<R, Field> samples[2 * BATCH];
            const int count = lesser(left, 2 * BATCH);
            for (int i = 0; i < count; ++i, located += 1) samples[i] = {anchor, field, low, high, located * p.step};
            for (int i = 0; i < count; ++i, visited += 1) samples[i].visit(field, action, Vec<R>(1), visited < end);
        }
    }
};

struct CellGauss : CellRule {
    template <int N> static DPT_INLINE Vec<double, N> weight(const Chords<N>&, int) { return 0.5; }

    template <class R, int N> static DPT_INLINE void prepare(Packet<R>& p, const Chords<N>& chords, int) {
        reach(p, chords);
        p.exact_step = chords.length, p.step = convert<R>(p.exact_step);
    }

    template <class R> static DPT_INLINE Span<R> span(const Packet<R>& p, int low, int high) {
        const Vec<R> from = clamp(R(low) - p.low[M], Vec<R>(0), p.step),
                     to = clamp(R(high + 1) - p.low[M], Vec<R>(0), p.step);
        return {from, to, to > from};
    }

    template <class R, class Field, class Action>
    static DPT_INLINE void march(const Packet<R>& p, int low, int high, const Field& field, Action& action) {
        using V = Vec<R>;
        using D = typename Packet<R>::D;
        const D from = clamp(double(low) - p.exact_low[M], D(0), p.exact_step);
        const D to = clamp(double(high + 1) - p.exact_low[M], D(0), p.exact_step);
        const V length = span(p, low, high).live ? convert<R>(to - from) : V(0);
        const Anchor<R> anchor(p, field, from);
        const V slope[3] = {1, p.slope_a, p.slope_b};
        V next[3], gap[3];
        for (int i = 0; i < 3; ++i) {
            const V at = i == M ? greater(anchor.at[M], R(low) - anchor.corner[M]) : anchor.at[i];
            const V within = at - floor(at);
            gap[i] = lesser(1 / abs(slope[i]), V(1e30));
            next[i] = (slope[i] < 0 ? within : 1 - within) * gap[i];
        }
        // Each round passes a plane, and planes are at least 1 apart in t, so this ends.
        for (V t = 0; any(t < length);) {
            Sample<R, Field> middles[2 * BATCH];
            V widths[2 * BATCH];
            int count = 0;
            for (; count < 2 * BATCH && any(t < length); ++count) {
                const V end = lesser(lesser(next[M], length), lesser(next[A], next[B]));
                widths[count] = end - t;
                middles[count] = {anchor, field, low, high, t + R(0.5) * widths[count]};
                for (int i = 0; i < 3; ++i) next[i] += next[i] <= end ? gap[i] : V(0);
                t = end;
            }
            for (int k = 0; k < count; ++k) {
                const Node<V>& middle = middles[k].node;
                const V offset = R(0.28867513459481288) * widths[k];
                Node<V> nodes[2] = {{middle.t - offset}, {middle.t + offset}};
                for (int i = 0; i < 3; ++i) {
                    nodes[0].within[i] = middle.within[i] - offset * slope[i];
                    nodes[1].within[i] = middle.within[i] + offset * slope[i];
                }
                action.in_cell(field, middles[k].cell, nodes, widths[k], widths[k] > 0);
            }
        }
    }
};

// region book:joseph-packet
struct Joseph {
    static constexpr int FIRST = 0, THICKNESS = MOST_PLANES, EXTRA_PLANES = 0;

    // Whole pieces are centred on planes of voxels, where the field is bilinear.
    template <class R, class Field, class Action>
    static DPT_INLINE void march(const Packet<R>& p, int low, int high, const Field& field, Action& action) {
        using V = Vec<R>;
        const bool whole = all((p.first <= R(low)) & (p.last >= R(high)));
        if (!whole && !any(span(p, low, high).live)) return;
        const int count = high - low + 1;
        typename Field::Cell cells[BATCH];
        const Anchor<R> anchor(p, field, double(low) - p.exact_low[M]);
        V within_a[BATCH], within_b[BATCH], onward = 0;
        for (int i = 0; i < count; ++i, onward += 1) {
            const V a = anchor.at[A] + onward * p.slope_a, b = anchor.at[B] + onward * p.slope_b;
            cells[i] = field.cell(anchor.corner, floor(a), floor(b));
            within_a[i] = a - floor(a), within_b[i] = b - floor(b);
        }
        const auto visit = [&](auto is_live) __attribute__((always_inline)) {
            V m = R(low);
            for (int i = 0; i < count; ++i, m += 1) {
                const Node<V> node = {m - p.low[M], {0, within_a[i], within_b[i]}};
                action.on_plane(field, cells[i], low + i - field.first_plane, node, is_live(m));
            }
        };
        if (whole) visit([](V) { return Mask<R>(-1); });
        else visit([&](V m) { return (m >= p.first) & (m <= p.last); });
    }
    // endregion book:joseph-packet

    template <int N> static DPT_INLINE Vec<double, N> weight(const Chords<N>&, int) { return 1; }

    template <class R, int N> static DPT_INLINE void prepare(Packet<R>& p, const Chords<N>& chords, int) {
        p.first = convert<R>(chords.hit ? ceil(chords.low[M] + 0.5) : 1e30);
        p.last = convert<R>(chords.hit ? floor(chords.high_m - 0.5) : -1e30);
    }

    template <class R> static DPT_INLINE Span<R> span(const Packet<R>& p, int low, int high) {
        const Vec<R> from = greater(p.first, Vec<R>(R(low))), to = lesser(p.last, Vec<R>(R(high)));
        return {from - p.low[M], to - p.low[M], from <= to};
    }

    // The partial pieces at the two ends. They alone change when an end slides.
    template <class R, int N, class Field, class Action, class D>
    static DPT_INLINE void ends(const Packet<R>& p, const Chords<N>& chords, const Field& field,
                                Action& action, D, D (&slide)[2]) {
        const D first_cut = ceil(chords.low[M] + 0.5) - 0.5, last_cut = floor(chords.high_m - 0.5) + 0.5;
        const auto uncut = last_cut < first_cut;
#pragma nounroll
        for (int e = 0; e < 2; ++e) {
            const D width = uncut ? chords.length : e == 0 ? first_cut - chords.low[M] : chords.high_m - last_cut;
            const D weight = e == 0 ? width : uncut ? D(0) : width;
            const auto needed = chords.hit & (Action::GRADIENT ? (width > 0) | (chords.ends[e].face != M) : weight > 0);
            slide[e] = 0;
            if (!any(needed)) continue;
            const Mask<R> live = convert<R>(needed ? D(1) : D(0)) > 0;
            const D t = chords.hit ? (e == 0 ? 0.5 * width : chords.length - 0.5 * width) : D(0);
            const Vec<R> amount = live ? convert<R>(weight) : Vec<R>(0);
            const Sample<R, Field> sample(Anchor<R>(p, field, t), field, -1, field.axes.size[M] - 1, Vec<R>(0));
            if constexpr (Action::GRADIENT) {
                Action probe;
                sample.visit(field, probe, Vec<R>(1), live);
                const Vec<R> along = probe.gradient[M] + p.slope_a * probe.gradient[A] + p.slope_b * probe.gradient[B];
                slide[e] = convert<double>(e == 0 ? -probe.value : probe.value) + 0.5 * width * convert<double>(along);
                action.absorb(probe, amount);
            } else {
                sample.visit(field, action, amount, live);
            }
        }
    }
};

}  // namespace dpt
