// Prim's algorithm on point clouds, with a vector of points at a time.
//
// A large cloud is cut into tiles that fit in the cache. An edge of its tree is also in the tree of any part
// of the graph that holds it, so it is enough to span each tile, and the bipartite graph between each pair
// of tiles, and to keep the spanning forest of the edges found. That computes each distance once, and the
// parts need no barrier between them.

namespace dpt {

// The points of a tile that are not yet in the tree, packed at the front.
template <class T> struct Outside {
    static constexpr int L = LANES<T>, GROUP = 4 * L;
    static constexpr T FAR = __builtin_inf();
    using V = Vec<T>;

    int count, dimensions, first_number;
    // Coordinates are (group, axis, GROUP). Each place also has its point's shortest edge to the tree, that
    // edge's other end, and the point's number.
    T *coordinates, *lengths, *group_minima;
    Key<T>*nearest, *numbers, *places;

    // `scratch` is SIMD_ROWS + `dimensions` rows of the padded count, which leaves room to align it.
    Outside(const T* points, int count, int dimensions, int first_number, T* scratch)
        : count(count), dimensions(dimensions), first_number(first_number) {
        static_assert(SIMD_ROWS >= 5 && SIMD_PADDING % GROUP == 0);
        const int padded = (count + GROUP - 1) / GROUP * GROUP;
        coordinates = reinterpret_cast<T*>((reinterpret_cast<u64>(scratch) + 63) & ~u64(63));
        lengths = coordinates + i64(padded) * dimensions;
        nearest = reinterpret_cast<Key<T>*>(lengths + padded);
        numbers = nearest + padded;
        places = numbers + padded;
        group_minima = lengths + 4 * padded;
        for (int place = 0; place < padded; ++place) {
            T* const to = column(place);
            for (i64 axis = 0; axis < dimensions; ++axis)
                to[axis * GROUP] = place < count ? points[i64(place) * dimensions + axis] : FAR;
            lengths[place] = group_minima[place / 4] = FAR;
            nearest[place] = 0;
            numbers[place] = first_number + place;
            places[place] = place;
        }
    }

    DPT_INLINE T* column(unsigned place) const {
        return coordinates + i64(place / GROUP * GROUP) * dimensions + place % GROUP;
    }

    // Offers every point its edge to the one that has just joined the tree.
    DPT_INLINE void relax(const T* __restrict joined, int number) {
        const T* __restrict from = coordinates;
        const Keys<T> newest = number;
        for (int group = 0; group < count; group += GROUP) {
            V squares[4] = {};
            for (int axis = 0; axis < dimensions; ++axis, from += GROUP) {
#pragma unroll
                for (int vector = 0; vector < 4; ++vector) {
                    const V gap = load<L>(from + vector * L) - joined[axis];
                    squares[vector] += gap * gap;
                }
            }
            V least = FAR;
#pragma unroll
            for (int vector = 0; vector < 4; ++vector) {
                const int at = group + vector * L;
                const V offered = squares[vector], held = load<L>(lengths + at), kept = lesser(offered, held);
                const Keys<T> inside = load<L>(nearest + at);
                // Of two equal edges to a point, the one from the lower number comes first.
                const Keys<T> on_tie = offered == held ? lesser(newest, inside) : inside;
                store(nearest + at, offered < held ? newest : on_tie);
                store(lengths + at, kept);
                least = lesser(least, kept);
            }
            store(group_minima + group / 4, least);
        }
    }

    DPT_INLINE V least_lengths() const {
        V least = FAR;
        for (int group = 0; group < count; group += GROUP) least = lesser(least, load<L>(group_minima + group / 4));
        return least;
    }

    // Returns the lowest i << 16 | j of the edges of this length, or all ones.
    DPT_INLINE unsigned first_edge(T length) const {
        Vec<unsigned, L> first = ~0u;
        for (int group = 0; group < count; group += GROUP) {
            if (!any(load<L>(group_minima + group / 4) == length)) continue;
#pragma unroll
            for (int at = group; at < group + GROUP; at += L) {
                const auto inside = convert<unsigned>(load<L>(nearest + at));
                const auto point = convert<unsigned>(load<L>(numbers + at));
                const auto code = lesser(inside, point) << 16 | greater(inside, point);
                first = lesser(first, code | convert<unsigned>(load<L>(lengths + at) != length));
            }
        }
        return __builtin_reduce_min(first);
    }

    DPT_INLINE bool holds(int number) const { return places[number - first_number] >= 0; }

    // The last point takes the place. Unless `relax` comes next, the minima must be mended.
    DPT_INLINE void remove(int number, bool mend_minima) {
        const int place = places[number - first_number], last = --count;
        T *const to = column(place), *const from = column(last);
        for (i64 axis = 0; axis < dimensions; ++axis) to[axis * GROUP] = from[axis * GROUP];
        lengths[place] = lengths[last], nearest[place] = nearest[last], numbers[place] = numbers[last];
        places[numbers[place] - first_number] = place;
        places[number - first_number] = -1;
        from[0] = lengths[last] = FAR;
        if (mend_minima) find_minima(place / GROUP * GROUP), find_minima(last / GROUP * GROUP);
    }

    DPT_INLINE void find_minima(int group) {
        V least = FAR;
        for (int at = group; at < group + GROUP; at += L) least = lesser(least, load<L>(lengths + at));
        store(group_minima + group / 4, least);
    }
};

struct Tile {
    int start, count;
};

// Writes the spanning tree of the tile `low`, or of its edges to `high` if that has points.
template <class T>
void span_tiles(const T* cloud, int dimensions, Tile low, Tile high, T* scratch, T* more_scratch, Entry* edges) {
    Outside<T> one(cloud + i64(low.start) * dimensions, low.count, dimensions, 0, scratch);
    Outside<T> other(cloud + i64(high.start) * dimensions, high.count, dimensions, low.count, more_scratch);
    const bool bipartite = high.count > 0;
    const auto index = [&](int number) -> i64 {
        return number < low.count ? low.start + number : high.start + number - low.count;
    };
    for (int edge = 0, joined = 0; edge < low.count + high.count - 1; ++edge) {
        const bool is_low = joined < low.count;
        (is_low ? one : other).remove(joined, bipartite);
        (is_low && bipartite ? other : one).relax(cloud + index(joined) * dimensions, joined);
        // Lengths are not negative, so they are ordered as their bits are.
        const auto least = __builtin_bit_cast(Keys<T>, lesser(one.least_lengths(), other.least_lengths()));
        const Key<T> key = __builtin_reduce_min(least);
        const T length = __builtin_bit_cast(T, key);
        const unsigned code = lesser(one.first_edge(length), bipartite ? other.first_edge(length) : ~0u);
        const int i = code >> 16, j = code & 0xFFFF;
        joined = one.holds(i) ? i : j;
        edges[edge] = Entry(key) << 64 | index(i) << 32 | index(j) << 1;
    }
}

// The minimum spanning forest of all edges added, in ascending order. Each array has a slot for each point.
struct Forest {
    int points;
    Entry *edges, *pending, *spare;
    int* parents;
    int count = 0, waiting = 0;

    // Returns where to write `more` edges.
    Entry* extend(int more) {
        if (waiting + more > points) settle();
        waiting += more;
        return pending + waiting - more;
    }

    void settle() {
        if (waiting) merge(merge_sort(pending, spare, waiting), waiting);
        waiting = 0;
    }

    // Kruskal's algorithm over the forest and `more` sorted edges.
    void merge(const Entry* sorted, int more) {
        Entry* const kept = sorted == spare ? pending : spare;
        for (int point = 0; point < points; ++point) parents[point] = point;
        int total = 0;
        for (int own = 0, added = 0; own < count || added < more;) {
            const bool is_own = added == more || (own < count && edges[own] < sorted[added]);
            const Entry edge = is_own ? edges[own++] : sorted[added++];
            const int i = root(u64(edge) >> 32), j = root(unsigned(edge) >> 1);
            parents[greater(i, j)] = lesser(i, j);
            if (i != j) kept[total++] = edge;
        }
        for (count = 0; count < total; ++count) edges[count] = kept[count];
    }

    int root(int point) {
        while (parents[point] != point) point = parents[point] = parents[parents[point]];
        return point;
    }
};

// Threads that share a cloud merge their forests in pairs as they finish: each takes the one that waits in
// `mailbox`, or leaves its own there. Returns true to the thread that ends with all of them.
inline bool gather_forests(Forest& forest, Entry* forests, int share, int shares, wp::int64* mailbox) {
    struct Letter {
        unsigned short share, merged;
        int edges;
    };
    for (unsigned short merged = 1; merged < shares;) {
        wp::int64 mail = __atomic_exchange_n(mailbox, 0, __ATOMIC_ACQ_REL);
        if (mail) {
            const auto letter = __builtin_bit_cast(Letter, mail);
            forest.merge(forests + i64(letter.share) * forest.points, letter.edges);
            merged += letter.merged;
            continue;
        }
        const auto own = __builtin_bit_cast(wp::int64, (Letter{(unsigned short)share, merged, forest.count}));
        if (__atomic_compare_exchange_n(mailbox, &mail, own, false, __ATOMIC_ACQ_REL, __ATOMIC_ACQUIRE)) return false;
    }
    return true;
}

// A job is one thread's share of a cloud. `counters` starts at 0, and has each cloud's next pair of tiles
// and its mailbox.
template <class T, class Lists, class Forests>
void point_prim_jobs(int worker, const wp::array_t<wp::int64>& ticket, const T* staged, int points, int dimensions,
                     int slots, int tile, const wp::array_t<T>& scratch, const Lists& lists,
                     const wp::array_t<int>& parents, const Forests& forests,
                     const wp::array_t<wp::int64>& counters, wp::int64* out_edges) {
    const i64 batch = forests.shape[0], shares = forests.shape[1], tiles = (points - 1) / tile + 1;
    const i64 room = scratch.shape[2];
    T* const own = scratch.data + 2 * worker * room;
    Entry* const pending = reinterpret_cast<Entry*>(lists.data) + i64(2 * worker) * points;
    const auto tile_at = [&](int number) { return Tile{number * tile, lesser(tile, points - number * tile)}; };
    for (i64 job; (job = take_job(ticket)) < batch * shares;) {
        const i64 item = job / shares, share = job % shares;
        Entry* const all = reinterpret_cast<Entry*>(forests.data) + item * shares * points;
        Forest forest{points, all + share * points, pending, pending + points, parents.data + i64(worker) * points};
        wp::int64* const counter = counters.data + 2 * item;
        for (i64 pair; (pair = __atomic_fetch_add(counter, 1, __ATOMIC_RELAXED)) < tiles * tiles;) {
            if (__atomic_load_n(ticket.data, __ATOMIC_RELAXED) >= i64(1) << 61) return;  // Ctrl-C
            // Single tiles are half the work of a pair, so they come last.
            const int apart = tiles - 1 - pair / tiles, first = pair % tiles;
            if (first + apart >= tiles) continue;
            const Tile low = tile_at(first), high = apart ? tile_at(first + apart) : Tile{};
            Entry* const found = forest.extend(low.count + high.count - 1);
            span_tiles(staged + item * points * dimensions, dimensions, low, high, own, own + room, found);
        }
        if (tiles > 1) {
            forest.settle();
            if (!gather_forests(forest, all, share, shares, counter + 1)) continue;
        }
        const Entry* const tree = tiles > 1 ? forest.edges : pending;
        for (int slot = 0; slot < slots; ++slot)
            out_edges[item * slots + slot] = slot < points - 1 ? i64(tree[slot]) : Bits<double>::MOST;
    }
}

}  // namespace dpt
