"""Quantum noise. A pixel's draws depend on the seed and its index alone, never on which thread makes them.

Warp's own Poisson generator works in FP32 and ends at 2^32, so the distributions are drawn here in FP64.
"""

import math
from typing import Literal

import warp as wp

f32 = wp.float32
f64 = wp.float64

# Up to this many photons in a pixel, each one's energy is drawn.
SINGLE_PHOTONS = 128
_REJECTION_FROM = 30.0
_TAU = wp.constant(f64(math.tau))
_ULP = wp.constant(f64(2.0**-52))
_GOLDEN = wp.constant(wp.uint64(0x9E3779B97F4A7C15))
_FIRST_MIX = wp.constant(wp.uint64(0xBF58476D1CE4E5B9))
_SECOND_MIX = wp.constant(wp.uint64(0x94D049BB133111EB))


@wp.func
def random_bits(key: wp.uint64, index: int) -> wp.uint64:
    """Number `index` of the SplitMix64 sequence from `key` (Steele, Lea and Flood, 2014)."""
    bits = key + (wp.uint64(index) + wp.uint64(1)) * _GOLDEN
    bits = (bits ^ (bits >> wp.uint64(30))) * _FIRST_MIX
    bits = (bits ^ (bits >> wp.uint64(27))) * _SECOND_MIX
    return bits ^ (bits >> wp.uint64(31))


@wp.func
def uniform(key: wp.uint64, index: int) -> f64:
    """Strictly between 0 and 1."""
    return (f64(random_bits(key, index) >> wp.uint64(12)) + f64(0.5)) * _ULP


@wp.func
def log_poisson(count: f64, mean: f64) -> f64:
    """The log probability by Stirling's series, arranged so that large counts do not cancel."""
    if count < f64(1.0):
        return -mean
    series = (f64(1.0) / f64(12.0) - f64(1.0) / (f64(360.0) * count * count)) / count
    return count * wp.log(mean / count) + (count - mean) - f64(0.5) * wp.log(_TAU * count) - series


@wp.func
def poisson(key: wp.uint64, mean: f64) -> f64:
    """By inversion for a small mean, else by transformed rejection (Hoermann, 1993)."""
    count = f64(0.0)
    if not mean >= f64(_REJECTION_FROM):
        rest = uniform(key, 0)
        chance = wp.exp(-mean)
        while rest > chance and chance > _ULP * _ULP:
            rest -= chance
            count += f64(1.0)
            chance *= mean / count
        return count
    b = f64(0.931) + f64(2.53) * wp.sqrt(mean)
    a = f64(-0.059) + f64(0.02483) * b
    # Three tries in four are accepted, so only a mean that is not finite reaches the bound.
    for attempt in range(256):
        u = uniform(key, 2 * attempt) - f64(0.5)
        v = uniform(key, 2 * attempt + 1)
        margin = f64(0.5) - wp.abs(u)
        count = wp.floor((f64(2.0) * a / margin + b) * u + mean + f64(0.43))
        if margin >= f64(0.07) and v <= f64(0.9277) - f64(3.6224) / (b - f64(2.0)):
            return count
        hat = v * (f64(1.1239) + f64(1.1328) / (b - f64(3.4))) / (a / (margin * margin) + b)
        if count >= f64(0.0) and wp.log(hat) <= log_poisson(count, mean):
            return count
    return mean


@wp.func
def unit_gamma(key: wp.uint64, shape: f64) -> f64:
    """A gamma variate of mean 1 and variance 1 / shape (Marsaglia and Tsang, 2000)."""
    d = shape - f64(1.0) / f64(3.0)
    scale = f64(1.0) / shape
    if shape < f64(1.0):
        d += f64(1.0)
        scale *= wp.pow(uniform(key, 0), f64(1.0) / shape)
    for attempt in range(256):
        radius = wp.sqrt(f64(-2.0) * wp.log(uniform(key, 3 * attempt + 1)))
        x = radius * wp.cos(_TAU * uniform(key, 3 * attempt + 2))
        root = f64(1.0) + x / wp.sqrt(f64(9.0) * d)
        v = root * root * root
        u = uniform(key, 3 * attempt + 3)
        if v > f64(0.0) and (
            u < f64(1.0) - f64(0.0331) * x * x * x * x
            or wp.log(u) < f64(0.5) * x * x + d * (f64(1.0) - v + wp.log(v))
        ):
            return d * v * scale
    return f64(1.0)


@wp.func
def transmitted(paths: wp.array[f32], table: wp.array[f32, Literal[2]], energy: int, pixel: int) -> f32:
    """The share of one energy's photons that reach a pixel. The arrays are those of kernels/spectral.py."""
    pixels = paths.shape[0] // table.shape[1]
    depth = f32(0.0)
    for material in range(table.shape[1]):
        depth += table[energy, material] * paths[material * pixels + pixel]
    return wp.exp(-depth)


@wp.kernel(module="unique", enable_backward=False)
def draw_counts(first: int, key: wp.uint64, means: wp.array[f32], out_counts: wp.array[f32]) -> None:
    """Photons of all energies count alike, and a sum of Poisson variates is one itself."""
    pixel = first + wp.tid()
    out_counts[pixel] = f32(poisson(random_bits(key, pixel), f64(means[pixel])))


@wp.kernel(module="unique", enable_backward=False)
def draw_deposits(
    first: int,
    key: wp.uint64,
    paths: wp.array[f32],
    photons: wp.array[f32],
    table: wp.array2d[f32],
    energies: wp.array[f32],
    mean_counts: wp.array[f32],
    mean_energies: wp.array[f32],
    mean_squares: wp.array[f32],
    open_shares: wp.array[f32],
    out_energies: wp.array[f32],
) -> None:
    """Draws the summed energy of a pixel's photons. The means are of their count, energy and its square.

    A collimator passes `open_shares` of the photons, whatever their energy. Without one the array is empty.
    """
    pixel = first + wp.tid()
    count_key = random_bits(key, pixel)
    energy_key = random_bits(count_key, -1)
    expected = f64(mean_counts[pixel])
    share = f64(1.0)
    if open_shares.shape[0] > 0:
        share = f64(open_shares[pixel])
    count = poisson(count_key, share * expected)
    total = f64(0.0)
    if count > f64(SINGLE_PHOTONS):
        # Given the count, a gamma variate has the sum's mean and variance, and is never negative.
        mean = f64(mean_energies[pixel]) / expected
        spread = f64(mean_squares[pixel]) / (expected * mean * mean) - f64(1.0)
        total = count * mean
        if spread > f64(1.0e-6):
            total *= unit_gamma(energy_key, count / spread)
    else:
        # Uniform variates made in ascending order meet the cumulative spectrum in one pass.
        energy = int(-1)
        cumulative = f64(0.0)
        log_above = f64(0.0)
        for photon in range(int(count)):
            log_above += wp.log(uniform(energy_key, photon)) / (count - f64(photon))
            target = expected * (f64(1.0) - wp.exp(log_above))
            while cumulative <= target and energy + 1 < energies.shape[0]:
                energy += 1
                cumulative += f64(photons[energy] * transmitted(paths, table, energy, pixel))
            total += f64(energies[energy])
    out_energies[pixel] = f32(total)


@wp.kernel(module="unique", enable_backward=False)
def add_scattered_deposits(
    first: int,
    key: wp.uint64,
    signal: wp.array[f32],
    mean_kev: wp.array[f32],
    spread_kev: wp.array[f32],
    out_energies: wp.array[f32],
) -> None:
    """Adds the summed energy of a pixel's scattered photons, whose mean and spread are those of its view."""
    pixel = first + wp.tid()
    view = pixel // (signal.shape[0] // mean_kev.shape[0])
    mean = f64(mean_kev[view])
    if mean > f64(0.0):
        # The primary photons draw from -1 upward, so the two sums are independent.
        pixel_key = random_bits(key, pixel)
        count = poisson(random_bits(pixel_key, -2), f64(signal[pixel]) / mean)
        spread = f64(spread_kev[view]) / mean
        total = count * mean
        if count > f64(0.0) and spread > f64(1.0e-3):
            total *= unit_gamma(random_bits(pixel_key, -3), count / (spread * spread))
        out_energies[pixel] = out_energies[pixel] + f32(total)
