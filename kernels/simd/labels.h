// The length of each ray in each chosen label, from the packets and slabs that give the depths.
//
// A sample's four weights are those that a scatter of 1 would add to its voxels. They go to the voxels' labels instead.

namespace dpt {

using Label = unsigned char;

// The labels where they are stored, for `VolumeField`.
struct StoredLabels {
    const Label* labels;

    template <int N> DPT_INLINE Quad<Vec<float, N>> read_faces(const Vec<int, N>& first, i64 a, i64 b) const {
        return Voxels::gather_faces<N>(labels, first, a, b);
    }
};

// A copy of a box of labels with x fastest, in which each cell has its face's four labels in one word.
template <class R> struct LabelBrick {
    static constexpr int N = LANES<R>, WORDS = 64 * 1024;
    using V = Vec<R>;
    using Cell = Vec<unsigned, N>;
    using Words = Vec<unsigned, 16>;

    unsigned* words;
    Box box;
    int first_plane, steps[3];
    // The low and the high five bits of each label present, as sets. Few labels that are absent are in both.
    unsigned low_bits, high_bits;

    // False when the box is too large.
    __attribute__((noinline)) bool fill(const Label* labels, const Axes& axes, const Box& wanted) {
        box = wanted, first_plane = box.low[M];
        const int X = axes.name[M] == 0 ? M : A, Y = M + A - X, pitch = (box.count(X) + 15) & ~15, rows = box.count(B);
        const i64 sheet = (i64(pitch) * box.count(Y)) | 16, end = i64(axes.size[M]) * axes.size[A] * axes.size[B] - 17;
        if (sheet * rows > WORDS || rows > MOST_WIDTH) return false;
        steps[X] = 1, steps[Y] = pitch, steps[B] = int(sheet);
        const auto offset = [&](int axis, int i) { return i64(clamp(i, 0, axes.size[axis] - 1)) * axes.stride[axis]; };
        i64 slices[MOST_WIDTH + 1];
        for (int b = 0; b <= rows; ++b) slices[b] = offset(B, box.low[B] + b);
        const int next_x = X == A, last_x = box.high[X] < axes.size[X] ? box.high[X] : axes.size[X] - 17;
        const i64 ahead = (X == M ? 10 : 3) * i64(axes.stride[Y]);
        Words low = 0, high = 0;
        for (int y = box.low[Y]; y <= box.high[Y]; ++y)
            for (int x = box.low[X]; x <= box.high[X]; x += 16) {
                const Label *near = labels + offset(Y, y), *far = labels + offset(Y, y + 1 - next_x);
                // `read(slice)` gives sixteen labels, each with its neighbour on a.
                const auto copy = [&](auto read) __attribute__((always_inline)) {
                    unsigned* to = words + (y - box.low[Y]) * pitch + x - box.low[X];
                    Words below = read(slices[0]);
                    for (int b = 1; b <= rows; ++b, to += sheet) {
                        const Words above = read(slices[b]);
                        store(to, below | above << 8);
                        low |= Words(1) << (below & 31), high |= Words(1) << (below >> 3 & 31);
                        below = above;
                    }
                };
                if (x >= 0 && x <= last_x && far - labels + slices[rows] + x <= end)
                    copy([&](i64 slice) {
                        __builtin_prefetch(near + slice + x + ahead + 16, 0, 2);
                        return convert<unsigned>(load<16>(near + slice + x)) |
                               convert<unsigned>(load<16>(far + slice + x + next_x)) << 16;
                    });
                else
                    copy([&](i64 slice) {
                        Label row[17], beside[16];
                        for (int i = 0; i < 17; ++i) row[i] = near[slice + offset(X, x + i)];
                        for (int i = 0; i < 16; ++i) beside[i] = next_x ? row[i + 1] : far[slice + offset(X, x + i)];
                        return convert<unsigned>(load<16>(row)) | convert<unsigned>(load<16>(beside)) << 16;
                    });
            }
        low_bits = __builtin_reduce_or(low), high_bits = __builtin_reduce_or(high);
        return true;
    }

    bool may_hold(int label) const { return low_bits >> (label & 31) & high_bits >> (label >> 3) & 1; }

    template <class D> DPT_INLINE D corner_near(int axis, D) const { return double(box.low[axis]); }

    DPT_INLINE Cell cell(const V (&corner)[3], V a, V b) const { return cell(corner, V(0), a, b); }
    DPT_INLINE Cell cell(const V (&)[3], V m, V a, V b) const {
        return convert<unsigned>(convert<int>(m * R(steps[M]) + (a * R(steps[A]) + b * R(steps[B]))));
    }

    DPT_INLINE Quad<V> read(const Cell& cell, int plane) const {
        // Idle lanes may be anywhere. `BrickField` says why the indices are volatile.
        const Cell inside = (cell + unsigned(plane * steps[M])) & (WORDS - 1);
        const volatile unsigned* index = reinterpret_cast<const volatile unsigned*>(&inside);
        Vec<int, N> face;
#pragma unroll
        for (int lane = 0; lane < N; ++lane) face[lane] = words[index[lane]];
        Quad<V> labels;
        for (int j = 0; j < 4; ++j) labels.at[j] = convert<R>(face >> 8 * j & 255);
        return labels;
    }
};

template <class R> class Labels {
    static constexpr int N = LANES<R>;
    using V = Vec<R>;

    struct Chosen {
        R label;
        int channel;
    };

    // Adds a scatter's weights to one packet's sums for some of the labels.
    template <class Source> struct Field : Source {
        const Chosen *first, *last;
        V* sums;

        DPT_INLINE void add(const typename Source::Cell& cell, int plane, const Quad<V>& weights) const {
            const Quad<V> face = Source::read(cell, plane);
            for (const Chosen* chosen = first; chosen < last; ++chosen) {
                V sum = 0;
                for (int j = 0; j < 4; ++j) sum = face.at[j] == chosen->label ? sum + weights.at[j] : sum;
                sums[chosen->channel] += sum;
            }
        }
    };

    StoredLabels stored;
    float* out;
    int channels = 0;
    Chosen all[256];
    V sums[TILE_RAYS / N * 256];  // `channels` for each packet
    alignas(64) unsigned words[LabelBrick<R>::WORDS];

public:
    template <class Task> void prepare(const Task& task) {
        stored = {task.labels.data}, out = task.out_lengths.data;
        for (int label = 0; label < 256; ++label)
            if (const int channel = task.channels.data[label]; channel >= 0) all[channels++] = {R(label), channel};
        __builtin_memset(sums, 0, sizeof(V) * channels * (TILE_RAYS / N));
    }

    template <class Rule>
    __attribute__((noinline)) void cross(const Axes& axes, const Packet<R>* packets, int count, const Box& box,
                                         bool dense) {
        const auto march = [&](auto field) __attribute__((always_inline)) {
            for (int i = 0; i < count; ++i, field.sums += channels) {
                Scatter<R> ones{1};
                Rule::march(packets[i], box.low[M], box.high[M] - Rule::EXTRA_PLANES, field, ones);
            }
        };
        LabelBrick<R> brick{words};
        if (!dense || !brick.fill(stored.labels, axes, box)) return march(in_place(axes, 0));
        Chosen present[256], *last = present;
        for (int k = 0; k < channels; ++k)
            if (brick.may_hold(int(all[k].label))) *last++ = all[k];
        if (last > present) march(Field<LabelBrick<R>>{brick, present, last, sums});
    }

    // Adds a packet's end pieces, and writes its lengths, which are (views, channels, pixels).
    template <class Rule>
    void finish(const Scene& scene, const Tile& tile, const Axes& axes, int packet, const Packet<R>& p,
                const Chords<N>& chords) {
        Scatter<R> ones{1};
        Vec<double, N> weight = Rule::weight(chords, scene.samples), unused[2];
        const auto field = in_place(axes, packet);
        Rule::ends(p, chords, field, ones, weight, unused);
        const Pixels<N> pixels(scene, tile, packet);
        const i64 area = i64(scene.rows) * scene.columns;
        for (int k = 0; k < channels; ++k) {
            const auto lengths = convert<float>(convert<double>(field.sums[k]) * (weight * chords.mm_per_step));
            float* image = out + (i64(tile.view) * (channels - 1) + k) * area;
            for (int lane = 0; lane < N; ++lane)
                if (chords.owned[lane]) image[pixels.ray[lane]] = lengths[lane];
            field.sums[k] = 0;
        }
    }

private:
    Field<VolumeField<R, StoredLabels>> in_place(const Axes& axes, int packet) {
        return {{stored, axes, {}}, all, all + channels, sums + packet * channels};
    }
};

struct NoLabels {
    template <class Task> void prepare(const Task&) {}
    template <class Rule, class... Unused> void cross(const Unused&...) {}
    template <class Rule, class... Unused> void finish(const Unused&...) {}
};

}  // namespace dpt
