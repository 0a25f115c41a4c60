// A vector of photons: their random numbers, geometry and events, as in kernels/transport/{scene,physics}.py.

namespace dpt {

constexpr float PI = 3.14159265358979f;

struct Triple {
    Reals x, y, z;
};

template <class V> DPT_INLINE Triple broadcast(const V& v) { return {Reals(v[0]), Reals(v[1]), Reals(v[2])}; }
DPT_INLINE Triple operator+(const Triple& a, const Triple& b) { return {a.x + b.x, a.y + b.y, a.z + b.z}; }
DPT_INLINE Triple operator-(const Triple& a, const Triple& b) { return {a.x - b.x, a.y - b.y, a.z - b.z}; }
DPT_INLINE Triple operator*(Reals s, const Triple& a) { return {s * a.x, s * a.y, s * a.z}; }
DPT_INLINE Triple advance(const Triple& from, Reals s, const Triple& way) {
    return {from.x + s * way.x, from.y + s * way.y, from.z + s * way.z};
}
DPT_INLINE Reals dot(const Triple& a, const Triple& b) { return a.x * b.x + a.y * b.y + a.z * b.z; }
DPT_INLINE Triple times(const wp::mat33& m, const Triple& a) {
    return {dot(broadcast(m.data[0]), a), dot(broadcast(m.data[1]), a), dot(broadcast(m.data[2]), a)};
}

struct Stream {
    Bits counter, key;

    DPT_INLINE Bits bits(unsigned index) const {
        Bits x = counter + index * unsigned(GOLDEN);
        x = (x ^ x >> 16) * unsigned(FIRST_MIX) + key;
        x = (x ^ x >> 15) * unsigned(SECOND_MIX);
        return x ^ x >> 15;
    }
    DPT_INLINE Reals draw(unsigned index) const {
        return convert<float>(as<Ints>(bits(index) >> 9)) * 0x1p-23f + 0x1p-24f;
    }
    DPT_INLINE Stream skip(unsigned count) const { return {counter + count * unsigned(GOLDEN), key}; }
};

// Each history's SplitMix64 number, as in kernels/noise.py.
DPT_INLINE Stream start_streams(u64 key, Ints histories) {
    auto x = key + (convert<u64>(histories) + 1) * 0x9E3779B97F4A7C15ull;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ull;
    x = (x ^ x >> 27) * 0x94D049BB133111EBull;
    x ^= x >> 31;
    return {convert<unsigned>(x), convert<unsigned>(x >> 32)};
}

// Of a positive normal number, by the series of atanh.
DPT_INLINE Reals logarithm(Reals x) {
    const Ints exponent = (as<Ints>(x) - 0x3F3504F3) >> 23;
    const Reals mantissa = as<Reals>(as<Ints>(x) - (exponent << 23));
    const Reals r = (mantissa - 1) / (mantissa + 1), s = r * r;
    return r * (2 + s * (2 / 3.0f + s * (2 / 5.0f + s * (2 / 7.0f)))) + convert<float>(exponent) * 0.69314718f;
}

// Halves the angle twice, to where the series is short.
DPT_INLINE Reals arctangent(Reals y, Reals x) {
    Reals t = y / (abs(x) + sqrt(x * x + y * y));
    t /= 1 + sqrt(1 + t * t);
    const Reals s = t * t;
    Reals series = 0;
    for (int k = 15; k > 0; k -= 2) series = 4.0f / k - s * series;
    return x < 0 ? (y < 0 ? Reals(-PI) : Reals(PI)) - t * series : t * series;
}

// The sine, and one minus the cosine, of an angle in turns.
struct Angle {
    Reals sine, versine;

    DPT_INLINE explicit Angle(Reals turns) {
        const Reals x = PI * (turns - floor(turns + 0.5f)), s = x * x;
        Reals odd = -1 / 39916800.0f, even = 1 / 479001600.0f;
        odd = 1 + s * (-1 / 6.0f + s * (1 / 120.0f + s * (-1 / 5040.0f + s * (1 / 362880.0f + s * odd))));
        even = 1 / 24.0f + s * (-1 / 720.0f + s * (1 / 40320.0f + s * (-1 / 3628800.0f + s * even)));
        sine = 2 * x * odd * (1 + s * (s * even - 0.5f));
        versine = 2 * s * odd * odd;
    }
};

DPT_INLINE Triple deflect(const Triple& d, Reals turn, Reals azimuth) {
    const Reals sign = d.z < 0 ? Reals(-1) : Reals(1), a = -1 / (sign + d.z);
    const Triple first{1 + sign * d.x * d.x * a, sign * d.x * d.y * a, -sign * d.x};
    const Triple second{d.x * d.y * a, sign + d.y * d.y * a, -d.y};
    const Angle angle(azimuth);
    const Triple sideways = advance((1 - angle.versine) * first, angle.sine, second);
    return advance((1 - turn) * d, sqrt(greater(turn * (2 - turn), Reals(0))), sideways);
}

DPT_INLINE Ints table_index(Reals x, int first_bits, int shift, int count) {
    return clamp((as<Ints>(abs(x)) - first_bits) >> shift, Ints(0), Ints(count - 1));
}
DPT_INLINE Ints energy_bin(Reals energy) { return table_index(energy, ENERGY_BITS, BIN_SHIFT, ENERGY_BINS); }
DPT_INLINE Ints factor_index(Ints kind, Reals energy, Reals turn) {
    return kind * TRANSFER_BINS + table_index(energy * energy * turn, TRANSFER_BITS, TRANSFER_SHIFT, TRANSFER_BINS);
}
DPT_INLINE Reals energy_ratio(Ints kind, Reals energy, Reals turn) {
    return kind == COMPTON ? 1 / (1 + energy * turn * float(1 / ELECTRON_KEV)) : Reals(1);
}

// `table` is twice the material, plus the kind.
DPT_INLINE Reals draw_turn(const float* quantiles, Ints table, Reals energy, Reals share) {
    const Ints node = table_index(energy, ENERGY_BITS, NODE_SHIFT, ENERGY_NODES);
    const Reals between = convert<float>(as<Ints>(energy) & ((1 << NODE_SHIFT) - 1)) * (1.0f / (1 << NODE_SHIFT));
    const Reals place = (sqrt(share) + 1 - sqrt(1 - share)) * (0.5f * QUANTILES);
    const auto q = gather_quads(quantiles, 2 * ((table * ENERGY_NODES + node) * (QUANTILES + 1) + convert<int>(place)));
    const Reals low = q.at[0] + between * (q.at[1] - q.at[0]), high = q.at[2] + between * (q.at[3] - q.at[2]);
    return low + (place - floor(place)) * (high - low);
}

DPT_INLINE Reals pace_of(Reals speed) { return 1 / greater(abs(speed), Reals(float(LEAST_SPEED))); }
DPT_INLINE Reals room_ahead(Reals inside, Reals width, Reals speed) { return speed < 0 ? inside : width - inside; }

// The nearest voxel, whatever the position.
struct Voxels {
    Ints x, y, z;

    DPT_INLINE Voxels(const wp::vec3i& sizes, const Triple& p) : x(at(p.x, sizes[0])), y(at(p.y, sizes[1])), z(at(p.z, sizes[2])) {}

    DPT_INLINE static Ints at(Reals position, int size) {
        return lesser(convert<int>(clamp(position, Reals(0), Reals(0x1p30f))), Ints(size - 1));
    }
    DPT_INLINE Ints cell(const wp::vec3i& sizes, int shift) const {
        const int across = ((sizes[0] - 1) >> shift) + 1, down = ((sizes[1] - 1) >> shift) + 1;
        return ((z >> shift) * down + (y >> shift)) * across + (x >> shift);
    }
};

template <class Beam> struct Detector {
    const Beam& beam;

    DPT_INLINE Triple in_frame(const Triple& position) const {
        return broadcast(beam.corner) + times(beam.to_frame, position);
    }

    // The point at (along, up) mm from the middle, and its normal per mm^2.
    DPT_INLINE Triple point(Reals along, Reals up, Triple& normal) const {
        const Triple upward = broadcast(beam.upward);
        Reals sag = 0, sine = 0, cosine = 1;
        if (beam.curvature != 0) {
            const Angle angle(along * (beam.curvature / (2 * PI)));
            sine = angle.sine, cosine = 1 - angle.versine;
            along = sine * (1 / beam.curvature), sag = angle.versine * (1 / beam.curvature);
        }
        normal = {-sine * upward.y, sine * upward.x - cosine * upward.z, cosine * upward.y};
        return advance({along, Reals(0), sag}, up, upward);
    }

    DPT_INLINE Triple unskew(const Triple& v) const {
        const Reals height = v.y * (1 / beam.upward[1]);
        return {v.x - height * beam.upward[0], height, v.z - height * beam.upward[2]};
    }

    DPT_INLINE Reals clearance(const Triple& p) const { return p.z - 0.5f * beam.curvature * (p.x * p.x + p.z * p.z); }

    // The distance to the front and the pixel there, or infinity and -1.
    DPT_INLINE Reals hit(const Triple& position, const Triple& direction, Ints& pixel) const {
        const Triple start = unskew(in_frame(position)), way = unskew(direction);
        const float bend = beam.curvature, columns = beam.pixels[0], rows = beam.pixels[1];
        Reals distance, arc;
        if (bend == 0) {
            distance = way.z < 0 ? -start.z / way.z : Reals(0);
            arc = start.x + distance * way.x;
        } else {
            const Reals twice = 2 * clearance(start), slope = bend * (start.x * way.x + start.z * way.z) - way.z;
            distance = twice / (slope + sqrt(slope * slope + bend * (way.x * way.x + way.z * way.z) * twice));
            const Triple end = advance(start, distance, way);
            arc = arctangent(bend * end.x, 1 - bend * end.z) * (1 / bend);
        }
        const Reals column = arc * (columns / beam.size[0]) + 0.5f * columns;
        const Reals row = (start.y + distance * way.y) * (rows / beam.size[1]) + 0.5f * rows;
        const Ints hits = (distance > 0) & (column >= 0) & (column < columns) & (row >= 0) & (row < rows);
        pixel = hits ? convert<int>(hits ? row : 0) * beam.pixels[0] + convert<int>(hits ? column : 0) : Ints(-1);
        return hits ? distance : Reals(__builtin_inff());
    }
};

}  // namespace dpt
