// A vector power of two, and loads and stores for the ragged end of an array.

namespace dpt {

constexpr double LOG2_E = 1.4426950408889634074;

template <class T> struct Format;
template <> struct Format<float> {
    using Bits = unsigned;
    static constexpr int MANTISSA = 23, BIAS = 127, DEGREE = 6;
};
template <> struct Format<double> {
    using Bits = u64;
    static constexpr int MANTISSA = 52, BIAS = 1023, DEGREE = 12;
};

// The Taylor coefficient of x^degree in 2^x.
constexpr double exp2_coefficient(int degree) {
    return degree == 0 ? 1.0 : exp2_coefficient(degree - 1) / (LOG2_E * degree);
}

template <int Degree, class T, int N> DPT_INLINE Vec<T, N> exp2_series(Vec<T, N> x) {
    constexpr T coefficient = exp2_coefficient(Degree);
    if constexpr (Degree == Format<T>::DEGREE) return Vec<T, N>(coefficient);
    else return exp2_series<Degree + 1>(x) * x + coefficient;
}

// 2^x within two units in the last place, and exactly 1 at 0. It gives 0 in place of most subnormal
// numbers, infinity from half a binade below the largest number, and NaN for NaN.
template <class T, int N> DPT_INLINE Vec<T, N> power_of_two(Vec<T, N> x) {
    using V = Vec<T, N>;
    using F = Format<T>;
    x = lesser(V(T(F::BIAS + 1)), greater(V(T(-F::BIAS)), x));
    // Adding this rounds to a whole number and leaves the biased exponent in the lowest bits.
    constexpr T shift = T(u64(3) << (F::MANTISSA - 1)) + F::BIAS;
    const V shifted = x + shift;
    const V scale = __builtin_bit_cast(V, __builtin_bit_cast(Vec<typename F::Bits, N>, shifted) << F::MANTISSA);
    return exp2_series<0>(x - (shifted - shift)) * scale;
}

// Up to N values from memory, converted to `To`. Lanes from `count` on are zero.
template <class To, int N, class T> DPT_INLINE Vec<To, N> load_up_to(const T* from, i64 count) {
    if (count >= N) return convert<To>(load<N>(from));
    T some[N] = {};
    for (int lane = 0; lane < count; ++lane) some[lane] = from[lane];
    return convert<To>(load<N>(some));
}

// Stores, or adds, the first `count` lanes. Returns whether all that was stored is finite.
template <class T, class From, int N>
DPT_INLINE bool store_up_to(T* to, i64 count, Vec<From, N> x, bool accumulate = false) {
    if (accumulate) x += load_up_to<From, N>(to, count);
    const Vec<T, N> rounded = convert<T>(x);
    constexpr T infinity = __builtin_inf();
    if (count >= N) {
        store(to, rounded);
        return all(abs(rounded) < infinity);
    }
    bool finite = true;
    for (int lane = 0; lane < count; ++lane) {
        to[lane] = rounded[lane];
        finite &= abs(to[lane]) < infinity;
    }
    return finite;
}

}  // namespace dpt
