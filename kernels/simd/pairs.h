// Vectors of FP32, and the gather of linear interpolation, for the back projector and the deformation.

// Vectors that span several registers are only passed to functions that are inlined.
#pragma clang diagnostic ignored "-Wpsabi"

namespace dpt {

constexpr int N = LANES<float>;
using Floats = Vec<float>;
using Ints = Vec<int>;
using Pairs = Vec<float, 2 * N>;

DPT_INLINE Floats lane_numbers() {
    Floats numbers;
    for (int lane = 0; lane < N; ++lane) numbers[lane] = lane;
    return numbers;
}

// values[at] and values[at + 1] for each lane, which are loaded as one word.
DPT_INLINE Pairs gather_pairs(const float* values, Ints at) {
    Vec<u64, N> pairs;
    for (int lane = 0; lane < N; ++lane) {
        u64 pair;
        __builtin_memcpy(&pair, values + unsigned(at[lane]), sizeof pair);
        pairs[lane] = pair;
    }
    return __builtin_bit_cast(Pairs, pairs);
}

}  // namespace dpt
