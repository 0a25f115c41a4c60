// Queues of records that are stored field by field. Lanes that are done drop out, so vectors stay full.

namespace dpt {

constexpr int WIDTH = LANES<float>, QUEUE_SLOTS = QUEUE_RECORDS + WIDTH;
using Reals = Vec<float>;
using Ints = Vec<int>;
using Bits = Vec<unsigned>;

template <class To, class From> DPT_INLINE To as(From x) { return __builtin_bit_cast(To, x); }

template <int... I> DPT_INLINE Ints count_up(Indices<int, I...>) { return Ints{I...}; }
DPT_INLINE Ints lane_numbers() { return count_up(UpTo<WIDTH>{}); }

DPT_INLINE unsigned mask_bits(Ints mask) {
#if defined(__AVX512DQ__)
    return __builtin_ia32_cvtd2mask512(mask);
#elif defined(__AVX2__) && !defined(__AVX512F__)
    return __builtin_ia32_movmskps256(as<Reals>(mask));
#else
    return __builtin_reduce_or(mask & (Ints(1) << lane_numbers()));
#endif
}

// `index` is in memory, from which scalar loads take it faster than it can be drawn out of a register.
DPT_INLINE Reals gather(const float* values, const unsigned* index) {
    Reals found;
#pragma unroll
    for (int lane = 0; lane < WIDTH; ++lane) found[lane] = values[index[lane]];
    return found;
}

DPT_INLINE Quad<Reals> gather_quads(const float* values, const unsigned* index) {
    return load_quads<WIDTH>([&](int lane) { return values + index[lane]; });
}

// Indices that the compiler must read back from memory.
struct Spilled {
    unsigned lanes[WIDTH];

    DPT_INLINE explicit Spilled(Ints index) {
        store(lanes, as<Bits>(index));
        asm("" : "+m"(lanes));
    }
};
DPT_INLINE Reals gather(const float* values, Ints index) { return gather(values, Spilled(index).lanes); }
DPT_INLINE Quad<Reals> gather_quads(const float* values, Ints index) {
    return gather_quads(values, Spilled(index).lanes);
}

// Moves the lanes of a mask to the front, in their order.
struct Packer {
#if defined(__AVX512F__)
    unsigned short mask;
    DPT_INLINE explicit Packer(unsigned bits) : mask(bits) {}
    DPT_INLINE Reals operator()(Reals x) const { return __builtin_ia32_compresssf512_mask(x, x, mask); }
#else
    // For each mask, the numbers of its lanes in four bits each.
    struct Orders {
        unsigned of[256] = {};
        constexpr Orders() {
            for (int bits = 0; bits < 256; ++bits)
                for (int lane = 7; lane >= 0; --lane)
                    if (bits >> lane & 1) of[bits] = of[bits] << 4 | lane;
        }
    };
    Ints order;
    DPT_INLINE explicit Packer(unsigned bits) {
        static constexpr Orders orders;
        order = Ints(orders.of[bits]) >> 4 * lane_numbers() & 7;
    }
    DPT_INLINE Reals operator()(Reals x) const {
#if defined(__AVX2__)
        return __builtin_ia32_permvarsf256(x, order);
#else
        return __builtin_shufflevector(x, order);
#endif
    }
#endif
};

// `Record` is a struct of vectors. Lanes past the end hold zeros, or what some earlier record left there.
template <class Record> struct Queue {
    static constexpr int FIELDS = sizeof(Record) / sizeof(Reals);
    struct Fields {
        Reals at[FIELDS];
    };

    alignas(VECTOR_BYTES) float rows[FIELDS][QUEUE_SLOTS] = {};
    int size = 0;

    DPT_INLINE bool full() const { return size > QUEUE_RECORDS - WIDTH; }

    DPT_INLINE Record get(int first) const {
        Fields fields;
#pragma unroll
        for (int f = 0; f < FIELDS; ++f) fields.at[f] = load<WIDTH>(rows[f] + first);
        return as<Record>(fields);
    }

    // Stores the lanes of a mask from `first` on, and returns the end. It may overwrite a whole vector there.
    template <int Count = FIELDS> DPT_INLINE int put(int first, Ints mask, const Record& record) {
        const unsigned bits = mask_bits(mask);
        const Packer pack(bits);
        const Fields fields = as<Fields>(record);
#pragma unroll
        for (int f = 0; f < Count; ++f) store(rows[f] + first, pack(fields.at[f]));
        return first + __builtin_popcount(bits);
    }

    DPT_INLINE void push(Ints mask, const Record& record) { size = put(size, mask, record); }
};

}  // namespace dpt
