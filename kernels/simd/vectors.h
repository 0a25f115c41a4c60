// Vectors in Clang's portable extensions, and the job queue, for every simd kernel.

// Warp leaves this off on the CPU. "on" fuses within an expression only, so results are repeatable.
#pragma clang fp contract(on)

#define DPT_INLINE inline __attribute__((always_inline))

namespace dpt {

using i64 = long long;
using u64 = unsigned long long;

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#else
constexpr int VECTOR_BYTES = 32;
#endif

// How many T fill a register.
template <class T> constexpr int LANES = VECTOR_BYTES / sizeof(T);

template <class T, int N = LANES<T>> using Vec = T __attribute__((ext_vector_type(N)));

template <class To, class From, int N> DPT_INLINE Vec<To, N> convert(Vec<From, N> x) {
    return __builtin_convertvector(x, Vec<To, N>);
}

// Neither needs an aligned address.
template <int N, class T> DPT_INLINE Vec<T, N> load(const T* from) {
    Vec<T, N> x;
    __builtin_memcpy(&x, from, sizeof x);
    return x;
}
template <class T, int N> DPT_INLINE void store(T* to, Vec<T, N> x) { __builtin_memcpy(to, &x, sizeof x); }

// Each is one instruction on x86, and gives `b` when `a` is NaN.
template <class V> DPT_INLINE V lesser(V a, V b) { return a < b ? a : b; }
template <class V> DPT_INLINE V greater(V a, V b) { return a > b ? a : b; }

// Gives `low` for NaN, so an index made from the result is always in range.
template <class V> DPT_INLINE V clamp(V x, V low, V high) { return lesser(greater(x, low), high); }

template <class V> DPT_INLINE V floor(V x) { return __builtin_elementwise_floor(x); }
template <class V> DPT_INLINE V abs(V x) { return __builtin_elementwise_abs(x); }
template <class V> DPT_INLINE V sqrt(V x) { return __builtin_elementwise_sqrt(x); }

template <class Mask> DPT_INLINE bool any(Mask mask) { return __builtin_reduce_or(mask) < 0; }
template <class Mask> DPT_INLINE bool all(Mask mask) { return __builtin_reduce_and(mask) < 0; }

// Threads draw job numbers from one counter. Warp's own atomics are plain adds on the CPU.
DPT_INLINE i64 take_job(const wp::array_t<wp::int64>& ticket) {
    return __atomic_fetch_add(ticket.data, 1, __ATOMIC_RELAXED);
}

}  // namespace dpt
