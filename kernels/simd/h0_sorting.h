// Sorting and selection without branches on the data.

namespace dpt {

// The entries of h0_sorting.py, as one number with the key in its upper half.
using Entry = __int128;

// Sorts without a branch on the data. Returns whichever of the two buffers holds the result.
template <class Item> const Item* merge_sort(Item* from, Item* to, int count) {
    for (int width = 1; width < count; width *= 2) {
        for (int start = 0; start < count; start += 2 * width) {
            const int middle = lesser(start + width, count), end = lesser(middle + width, count);
            int left = start, right = middle, out = start;
            if (end - middle == width) {
                // Equal halves merge from both ends at once, and neither end can run out.
                int last_left = middle - 1, last_right = end - 1;
                for (int back = end - 1; out < back; ++out, --back) {
                    const Item a = from[left], b = from[right], c = from[last_left], d = from[last_right];
                    to[out] = lesser(a, b);
                    to[back] = greater(c, d);
                    left += a < b, right += !(a < b);
                    last_left -= c > d, last_right -= !(c > d);
                }
                continue;
            }
            while (left < middle && right < end) {
                const Item a = from[left], b = from[right];
                to[out++] = lesser(a, b);
                left += a < b, right += !(a < b);
            }
            while (left < middle) to[out++] = from[left++];
            while (right < end) to[out++] = from[right++];
        }
        Item* const sorted = to;
        to = from, from = sorted;
    }
    return from;
}

// Moves the `wanted` least of `count` distinct entries to the front. Pivots come from scattered places, so
// that no order of the input is slow.
template <class Item> void select_least(Item* entries, int count, int wanted) {
    for (u64 state = count; wanted > 0 && wanted < count;) {
        Item* drawn[3];
        for (Item*& one : drawn) {
            state = state * 6364136223846793005ull + 1442695040888963407ull;
            one = entries + ((state >> 32) * count >> 32);
        }
        const bool rises = *drawn[0] < *drawn[1];
        Item* const median = rises == (*drawn[1] < *drawn[2])   ? drawn[1]
                             : rises == (*drawn[0] < *drawn[2]) ? drawn[2]
                                                                : drawn[0];
        const Item pivot = *median;
        *median = entries[count - 1];
        int below = 0;
        for (int at = 0; at < count - 1; ++at) {
            const Item entry = entries[at];
            entries[at] = entries[below];
            entries[below] = entry;
            below += entry < pivot;
        }
        entries[count - 1] = entries[below];
        entries[below] = pivot;
        if (wanted <= below)
            count = below;
        else
            entries += below + 1, count -= below + 1, wanted -= below + 1;
    }
}

// Sorts each run of `width` entries in each row of `slots`, or only parts its halves if `spare` is null. A
// job is `together` runs.
inline void order_runs(const wp::array_t<wp::int64>& ticket, Entry* entries, Entry* spare, i64 rows, int slots,
                       int width, int together) {
    const i64 runs = (slots - 1) / width + 1;
    for (i64 job; (job = take_job(ticket)) < (rows * runs + together - 1) / together;) {
        for (i64 run = job * together; run < lesser((job + 1) * together, rows * runs); ++run) {
            const int start = run % runs * width, count = lesser(width, slots - start);
            const i64 at = run / runs * slots + start;
            if (!spare)
                select_least(entries + at, count, width / 2);
            else if (merge_sort(entries + at, spare + at, count) != entries + at)
                for (int entry = 0; entry < count; ++entry) entries[at + entry] = spare[at + entry];
        }
    }
}

}  // namespace dpt
