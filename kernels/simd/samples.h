// Where a packet's samples come from (a field), and what is done with each (an action).
//
// A cell's face is a Quad of the voxels at (a, b), (a, b + 1), (a + 1, b) and (a + 1, b + 1).

namespace dpt {

// Reads or adds to a brick. Coordinates count from the corner of its box.
template <class R, class T> struct BrickField {
    static constexpr int N = LANES<R>;
    using V = Vec<R>;
    using Cell = Vec<unsigned, N>;

    T* pairs;
    int low[3], first_plane, plane_pitch;
    V row_step, plane_step;
    Cell last_in_plane, last_in_brick;

    explicit BrickField(Brick<T>& brick)
        : pairs(brick.pairs),
          low{brick.box.low[M], brick.box.low[A], brick.box.low[B]},
          first_plane(low[M]),
          plane_pitch(brick.plane_pitch),
          row_step(R(brick.pitch)),
          plane_step(R(plane_pitch)),
          last_in_plane(plane_pitch - 2),
          last_in_brick((brick.box.count(M) - 1) * plane_pitch - 2) {}

    template <class D> DPT_INLINE D corner_near(int axis, D) const { return double(low[axis]); }

    // Idle lanes may be anywhere; the unsigned minimum keeps them inside.
    DPT_INLINE Cell cell(const V (&)[3], V a, V b) const { return lesser(whole(b * row_step + a), last_in_plane); }
    DPT_INLINE Cell cell(const V (&)[3], V m, V a, V b) const {
        return lesser(whole(m * plane_step + (b * row_step + a)), last_in_brick);
    }

    DPT_INLINE Quad<V> read(const Cell& cell, int plane) const {
        const auto face = load_quads<N>(addresses(cell, plane));
        return {{convert<R>(face.at[0]), convert<R>(face.at[1]), convert<R>(face.at[2]), convert<R>(face.at[3])}};
    }
    DPT_INLINE void add(const Cell& cell, int plane, const Quad<V>& face) const {
        add_quads(addresses(cell, plane), face);
    }

private:
    static DPT_INLINE Cell whole(V x) { return __builtin_bit_cast(Cell, convert<int>(x)); }

    DPT_INLINE auto addresses(const Cell& cell, int plane) const {
        // Volatile, because loading each index from the stack beats extracting it from a register.
        const volatile unsigned* index = reinterpret_cast<const volatile unsigned*>(&cell);
        T* first = pairs + 2 * i64(plane) * plane_pitch;
        return [=](int lane) { return first + 2 * u64(index[lane]); };
    }
};

// Reads or adds to the volume itself: for rays too sparse to be worth a brick, and for Joseph's end pieces.
// Each ray counts its coordinates from a corner of its own. `Volume` is `Voxels`, or a pointer to the sums.
template <class R, class Volume> struct VolumeField {
    static constexpr int N = LANES<R>;
    static constexpr int first_plane = 0;
    using V = Vec<R>;
    using I = Vec<int, N>;

    // A face that reaches beyond the grid is moved inside, so that its voxels are always the same steps apart.
    struct Cell {
        I m, first;
        V beyond_a, beyond_b;  // where the true face lies, counted from the moved one
    };

    const Volume& volume;
    const Axes axes;
    const Owned owned;

    template <class D> DPT_INLINE D corner_near(int, D position) const { return floor(position); }

    DPT_INLINE Cell cell(const V (&corner)[3], V a, V b) const { return cell(corner, -corner[M], a, b); }
    DPT_INLINE Cell cell(const V (&corner)[3], V m, V a, V b) const {
        m += corner[M], a += corner[A], b += corner[B];
        const V inner_a = move_inside(a, A), inner_b = move_inside(b, B);
        return {convert<int>(clamp(m, V(-1), V(R(axes.size[M] - 1)))),
                convert<int>(inner_a) * axes.stride[A] + convert<int>(inner_b) * axes.stride[B], a - inner_a,
                b - inner_b};
    }

    DPT_INLINE Quad<V> read(const Cell& cell, int plane) const {
        const auto stored = volume.read_faces(find_plane(cell, plane) * axes.stride[M] + cell.first, step(A), step(B));
        Quad<V> face;
        for (int j = 0; j < 4; ++j) face.at[j] = convert<R>(stored.at[j]);
        each_edge(cell, face, [](V beyond, V& low, V& high) {
            low = beyond > 0 ? high : low;
            high = beyond < 0 ? low : high;
        });
        return face;
    }

    DPT_INLINE void add(const Cell& cell, int plane, Quad<V> face) const {
        const I m = find_plane(cell, plane);
        const V size = abs(face.at[0]) + abs(face.at[1]) + abs(face.at[2]) + abs(face.at[3]);
        const I wanted = (m >= owned.low) & (m <= owned.high) & convert<int>(size != 0);
        if (!any(wanted)) return;
        each_edge(cell, face, [](V beyond, V& low, V& high) {
            const V both = low + high;
            low = beyond == 0 ? low : beyond < 0 ? both : V(0);
            high = beyond == 0 ? high : beyond > 0 ? both : V(0);
        });
        const I first = m * axes.stride[M] + cell.first;
        const i64 a = step(A), b = step(B);
        for (int lane = 0; lane < N; ++lane) {
            if (!wanted[lane]) continue;
            auto* to = volume + first[lane];
            to[0] += face.at[0][lane], to[a] += face.at[2][lane];
            to[b] += face.at[1][lane], to[a + b] += face.at[3][lane];
        }
    }

private:
    DPT_INLINE V move_inside(V x, int axis) const { return clamp(x, V(0), V(R(greater(axes.size[axis] - 2, 0)))); }
    DPT_INLINE int step(int axis) const { return axes.size[axis] > 1 ? axes.stride[axis] : 0; }
    DPT_INLINE I find_plane(const Cell& cell, int plane) const {
        return clamp(cell.m + plane, I(0), I(axes.size[M] - 1));
    }

    template <class Visit> static DPT_INLINE void each_edge(const Cell& cell, Quad<V>& face, Visit visit) {
        visit(cell.beyond_a, face.at[0], face.at[2]), visit(cell.beyond_a, face.at[1], face.at[3]);
        visit(cell.beyond_b, face.at[0], face.at[1]), visit(cell.beyond_b, face.at[2], face.at[3]);
    }
};

// A sample: its distance along the chord, and its place within its cell on m, a and b.
template <class V> struct Node {
    V t, within[3];
};

// Sums the field, and with GRADIENT also grad f and t grad f.
template <class R, bool WITH_GRADIENT> struct Gather {
    using Real = R;
    using Stored = float;
    using V = Vec<R>;
    static constexpr bool GRADIENT = WITH_GRADIENT, WRITES = false;

    V value = 0, gradient[3] = {}, moment[3] = {};

    DPT_INLINE Gather fresh() const { return {}; }
    DPT_INLINE void absorb(const Gather& part, V weight = 1) {
        value += weight * part.value;
        if constexpr (GRADIENT)
            for (int i = 0; i < 3; ++i) gradient[i] += weight * part.gradient[i], moment[i] += weight * part.moment[i];
    }

    // A sample of weight 1 on a plane of voxels.
    template <class Field>
    DPT_INLINE void on_plane(const Field& field, const typename Field::Cell& cell, int plane, const Node<V>& node,
                             Mask<R> live) {
        const Bilinear f = bilinear(field.read(cell, plane), node);
        value += live ? f.value : V(0);
        if constexpr (GRADIENT) {
            add_slope(A, live ? f.by_a : V(0), node.t);
            add_slope(B, live ? f.by_b : V(0), node.t);
        }
    }

    // Samples of one weight inside one cell.
    template <class Field, int COUNT>
    DPT_INLINE void in_cell(const Field& field, const typename Field::Cell& cell, const Node<V> (&nodes)[COUNT],
                            V weight, Mask<R> live) {
        const Quad<V> lower = field.read(cell, 0), upper = field.read(cell, 1);
#pragma unroll
        for (const Node<V>& node : nodes) {
            const Bilinear f = bilinear(lower, node), g = bilinear(upper, node);
            const V m = node.within[M], by_m = g.value - f.value;
            value += live ? weight * (f.value + m * by_m) : V(0);
            if constexpr (GRADIENT) {
                add_slope(M, live ? weight * by_m : V(0), node.t);
                add_slope(A, live ? weight * (f.by_a + m * (g.by_a - f.by_a)) : V(0), node.t);
                add_slope(B, live ? weight * (f.by_b + m * (g.by_b - f.by_b)) : V(0), node.t);
            }
        }
    }

private:
    struct Bilinear {
        V value, by_a, by_b;
    };

    static DPT_INLINE Bilinear bilinear(const Quad<V>& face, const Node<V>& node) {
        const V near_step = face.at[1] - face.at[0], far_step = face.at[3] - face.at[2];
        const V near = face.at[0] + node.within[B] * near_step, far = face.at[2] + node.within[B] * far_step;
        return {near + node.within[A] * (far - near), far - near, near_step + node.within[A] * (far_step - near_step)};
    }
    DPT_INLINE void add_slope(int axis, V slope, V t) { gradient[axis] += slope, moment[axis] += t * slope; }
};

// The transpose of Gather: spreads each ray's seed over the voxels that its samples read.
template <class R> struct Scatter {
    using Real = R;
    using Stored = R;
    using V = Vec<R>;
    static constexpr bool GRADIENT = false, WRITES = true;

    V seed = 0;

    DPT_INLINE Scatter fresh() const { return *this; }
    DPT_INLINE void absorb(const Scatter&) {}

    template <class Field>
    DPT_INLINE void on_plane(const Field& field, const typename Field::Cell& cell, int plane, const Node<V>& node,
                             Mask<R> live) {
        field.add(cell, plane, spread(live ? seed : V(0), node));
    }

    template <class Field, int COUNT>
    DPT_INLINE void in_cell(const Field& field, const typename Field::Cell& cell, const Node<V> (&nodes)[COUNT],
                            V weight, Mask<R> live) {
        const V amount = live ? seed * weight : V(0);
        Quad<V> faces[2];
#pragma unroll
        for (int k = 0; k < COUNT; ++k) {
            const V upper = amount * nodes[k].within[M];
            const Quad<V> parts[2] = {spread(amount - upper, nodes[k]), spread(upper, nodes[k])};
            for (int side = 0; side < 2; ++side)
                for (int j = 0; j < 4; ++j)
                    faces[side].at[j] = k ? faces[side].at[j] + parts[side].at[j] : parts[side].at[j];
        }
        field.add(cell, 0, faces[0]);
        field.add(cell, 1, faces[1]);
    }

private:
    static DPT_INLINE Quad<V> spread(V amount, const Node<V>& node) {
        const V far = amount * node.within[A], near = amount - far, b = node.within[B];
        return {{near - near * b, near * b, far - far * b, far * b}};
    }
};

}  // namespace dpt
