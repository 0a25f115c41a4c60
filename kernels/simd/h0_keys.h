// Floats as integers in the same order: the vector forms of h0_keys.py.

namespace dpt {

template <class T> struct Bits;
template <> struct Bits<float> {
    using Key = int;
    using Unsigned = unsigned;
    using Pair = u64;
    static constexpr Key MOST = 0x7FFFFFFF, INFINITE = 0x7F800000;
};
template <> struct Bits<double> {
    using Key = __remove_cvref(decltype((Vec<double>() < 0.0)[0]));  // long or long long, as comparisons give
    using Unsigned = u64;
    using Pair = unsigned __int128;
    static constexpr Key MOST = 0x7FFFFFFFFFFFFFFF, INFINITE = 0x7FF0000000000000;
};

template <class T> using Key = typename Bits<T>::Key;
template <class T> using Keys = Vec<Key<T>>;

template <class T> DPT_INLINE Keys<T> load_bits(const T* from) {
    return __builtin_bit_cast(Keys<T>, load<LANES<T>>(from));
}

template <class T, class K> DPT_INLINE K total_key(K bits) {
    return bits ^ ((bits >> (8 * sizeof(T) - 1)) & Bits<T>::MOST);
}

template <class K> DPT_INLINE Vec<K> lane_numbers() {
    Vec<K> numbers;
    for (int lane = 0; lane < LANES<K>; ++lane) numbers[lane] = lane;
    return numbers;
}

}  // namespace dpt
