// The function from stored voxels to the field. `VoxelMap` in kernels/densities.py defines it.

namespace dpt {

struct VoxelMap {
    float offset, scale, least, tent_end, tent_fall, of_tent, of_rest;

    VoxelMap() = default;
    template <class WarpMap> explicit VoxelMap(const WarpMap& same) {
        static_assert(sizeof same == sizeof *this);
        __builtin_memcpy(this, &same, sizeof same);
    }

    bool is_ramp() const { return tent_fall == 0 && of_rest == 1; }
    bool is_identity() const { return is_ramp() && offset == 0 && scale == 1 && least < -__FLT_MAX__; }

    // NaN stays NaN, so that the depths show it.
    template <class V> DPT_INLINE V ramp(V stored) const { return greater(V(least), (stored + offset) * scale); }

    template <class V> DPT_INLINE V operator()(V stored) const {
        const V rising = ramp(stored), tent = greater(lesser(rising, tent_fall * (tent_end - rising)), V(0));
        return of_tent * tent + of_rest * (rising - tent);
    }
};

}  // namespace dpt
