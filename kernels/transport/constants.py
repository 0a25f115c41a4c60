"""What the reference, the tables and both kinds of transport kernel must agree on."""

# The two ways to scatter. A tally that is split by kind has a third plane, for more than one event.
COMPTON, RAYLEIGH, MULTIPLE = 0, 1, 2
ELECTRON_KEV = 510.99895

# A positive FP32 number's bits are nearly its logarithm, so a shift of them indexes a logarithmic table.
# Energies start at 0.5 keV, with 512 bins of cross-sections and 16 nodes of angles to an octave.
LOWEST_KEV, HIGHEST_KEV = 0.5, 800.0
ENERGY_BITS, BIN_SHIFT, NODE_SHIFT = 0x3F000000, 14, 19
ENERGY_BINS, ENERGY_NODES = 11 * 512, 11 * 16
# The transfer, E^2 (1 - cos) in keV^2, starts at 2^-12, with 64 bins to an octave.
TRANSFER_BITS, TRANSFER_SHIFT, TRANSFER_BINS = 0x39800000, 17, 33 * 64
QUANTILES = 128

# The smallest cell with a bound of its own is 4 voxels wide.
BLOCK_SHIFT = 2
# The cell faces that an isotropic path crosses, for each cell's width that it goes.
CROSSINGS = 1.5
# Attenuation is kept within these, in 1/mm, so that no value of a voxel stops a photon from moving on.
LEAST_MU, MOST_MU = 1e-30, 1e30
# No component of a velocity is taken to be slower than this, in voxels per mm.
LEAST_SPEED = 1e-12

IMPORTANCE_SAMPLES, LEAST_IMPORTANCE = 32, 0.04
MOST_TRIALS = 32.0
# A trial whose weight falls under this many times 1 / trials plays Russian roulette.
LEAST_WEIGHT = 0.8
# The points of a flight at which its attenuation is differentiated.
TRACK_SAMPLES = 8

# A stream of random numbers advances by GOLDEN, and the streams of a collision's trials lie BRANCH apart.
GOLDEN, FIRST_MIX, SECOND_MIX = 0x9E3779B9, 0x21F0AAAD, 0x735A2D97
BRANCH = (GOLDEN << 20) % 2**32

# The sums that a view keeps beside its image. The last three are of the scores times 1, E and E^2.
ABSORBED, UNSCATTERED, ESCAPED, MOMENTS, TOTALS = 0, 1, 2, 3, 6
# Tallies are integers, whose sum does not depend on its order. These are their steps to 1 keV and to a score.
ENERGY_STEPS, SCORE_STEPS = 2.0**12, 2.0**20
MOST_STEPS = 2.0**62
