"""Scenes and independent answers for photon transport."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
import warp as wp
import xraylib
import xraylib_np

import dpt
from dpt.geometry import DetectorGeometry
from dpt.spectral import Material
from dpt.transport import Collimator, TransportSpec, prepare_transport, scatter_signal, scatter_vjp
from dpt.volumes import GridSpec


class Images(NamedTuple):
    signal: np.ndarray
    error: np.ndarray
    energies: np.ndarray


def on_device(values, workspace, grad=False):
    return wp.array(np.ravel(values), dtype=wp.float32, device=workspace.device, requires_grad=grad)


def follow(workspace, densities, histories, seed=0):
    signal, error = (on_device(np.zeros(workspace.shape), workspace) for _ in range(2))
    energies = on_device(np.zeros((len(workspace.views), 3)), workspace)
    outputs = {"out_signal": signal, "out_standard_error": error, "out_energies": energies}
    scatter_signal(
        on_device(densities, workspace), workspace=workspace, histories=histories, seed=seed, **outputs
    )
    images = (np.float64(array.numpy()).reshape(workspace.shape) for array in (signal, error))
    return Images(*images, energies.numpy().reshape(-1, 3))


def differentiate(workspace, densities, seeds, histories, seed=0):
    values, gradient = on_device(densities, workspace), on_device(densities, workspace)
    cotangent = on_device(np.broadcast_to(seeds, workspace.shape), workspace)
    scatter_vjp(
        values,
        adj_signal=cotangent,
        workspace=workspace,
        histories=histories,
        seed=seed,
        out_densities=gradient,
    )
    return np.float64(gradient.numpy()).reshape(np.shape(densities))


def mean_and_error(samples):
    return np.mean(samples, axis=0), np.std(samples, axis=0, ddof=1) / math.sqrt(len(samples))


# Case 2 of AAPM Report 195 (Sechopoulos et al., 2015), full field at 0 degrees: the mean of four codes, in eV
# for each emitted photon, in regions of 30 mm at (-180, -180), (0, -180), (-90, -90), (0, -90) and (0, 0) mm.
PUBLISHED = {
    "primary": (4.047, 4.193, 4.263, 4.315, 4.363),
    "all": (4.141, 7.962, 12.737, 14.177, 15.838),
    "compton": (0.942, 1.745, 2.758, 2.983, 3.234),
    "rayleigh": (0.518, 0.728, 1.004, 1.029, 1.053),
    "multiple": (2.661, 5.453, 8.932, 10.111, 11.478),
    "120 kVp": (4.644, 8.945, 14.215, 15.863, 17.762),
}
TISSUE = {"H": 10.5, "C": 25.6, "N": 2.7, "O": 60.2, "Na": 0.1, "P": 0.2, "S": 0.3, "Cl": 0.2, "K": 0.2}
AIR = {"C": 0.0124, "N": 75.5268, "O": 23.1781, "Ar": 1.2827}
PLANE = DetectorGeometry((0, 0, 0), (-180, -180, 1800), (1, 0, 0), (0, 1, 0), (30, 30), (13, 13))
_REGIONS = [0, 0, 3, 3, 6], [0, 6, 3, 6, 6]


def published_case(method, histories, spectrum=None, seed=0, **where):
    """Return the five regions' scatter (3 kinds, 5) in eV for each emitted photon.

    The grid holds the air too, out to 585 mm from the axis. The report's source is isotropic and dpt's beam
    is flat, so the field is cut into 5x5 tiles, each weighted by its solid angle. The scene has the symmetry
    of a square, so six tiles stand for them all.
    """
    grid = GridSpec((36, 3, 3), (390, 390, 50), (-390, -390, 25))
    densities = np.zeros((2, *grid.shape))
    densities[0, 31:35, 1, 1] = 1.03
    densities[1] = np.where(densities[0], 0, 0.001205)
    spectrum = spectrum or dpt.Spectrum([56.4], [1])
    materials = [Material(TISSUE, 1.03), Material(AIR, 1)]
    spec = TransportSpec(spectrum, materials, method=method, by_kind=True, active_densities=False)
    signal, photons = 0, 0
    for tile, (x, y, twins) in enumerate([(0, 0, 1), (1, 0, 4), (1, 1, 4), (2, 0, 4), (2, 1, 8), (2, 2, 4)]):
        field = Collimator(78, 78, (78 * x, 78 * y))
        workspace = prepare_transport(grid, PLANE, spec, collimator=field, **where)
        weight = twins * (1800 / math.hypot(*field.centre_mm, 1800)) ** 3
        signal += weight * follow(workspace, densities, histories * twins // 25, 6 * seed + tile).signal[0]
        photons += weight * spectrum.photons.sum() * PLANE.pixels / 25
    turned = [np.rot90(one, turn, (1, 2)) for one in (signal, signal.swapaxes(1, 2)) for turn in range(4)]
    return 1000 * np.mean(turned, axis=0)[:, *_REGIONS] / photons


def single_scatter(block_mm, layers, formulas, view, energy_kev, nodes=(10, 12, 4)):
    """Return each pixel's keV from one Compton and from one Rayleigh event (2, rows, columns), by quadrature.

    The beam of one photon a pixel runs along z, through a block centred on the origin whose equal `layers`
    (M, L) hold the densities of compounds. xraylib gives the cross-sections directly. `nodes` are Gauss nodes
    across the beam, along it in each layer, and across a pixel. The beam must be the detector's shadow, and
    must not leave the block by a side.
    """

    def gauss(count, low, high):
        points, weights = np.polynomial.legendre.leggauss(count)
        return (low + high) / 2 + points * (high - low) / 2, weights * (high - low) / 2

    def per_density(function, *arguments):
        parts = [xraylib.CompoundParser(formula) for formula in formulas]
        values = (function(np.array(part["Elements"]), *arguments) for part in parts)
        return (
            np.array([np.tensordot(p["massFractions"], v, 1) for p, v in zip(parts, values, strict=True)])
            / 10
        )

    angles, line = np.linspace(1e-3, np.pi, 4000), np.array([float(energy_kev)])
    kept = [1 / (1 + energy_kev / 510.999 * (1 - np.cos(angles))), np.ones_like(angles)]
    sections = [
        per_density(function, line, angles)[:, 0] for function in (xraylib_np.DCS_Compt, xraylib_np.DCS_Rayl)
    ]
    losses = [layers.T @ per_density(xraylib_np.CS_Total, energy_kev * ratio) for ratio in kept]
    edges = np.linspace(-block_mm[2] / 2, block_mm[2] / 2, layers.shape[1] + 1)
    source, half = np.array(view.source_mm), np.multiply(view.spacing_mm, view.shape[::-1]) / 2
    (x, x_weights), (y, y_weights) = (gauss(nodes[0], -side, side) for side in half)
    aims = (
        np.stack([*np.meshgrid(x, y), np.full((nodes[0],) * 2, view.origin_mm[2])], -1).reshape(-1, 1, 3)
        - source
    )
    photons = np.outer(y_weights, x_weights).reshape(-1, 1) / np.prod(view.spacing_mm)
    incoming = aims / np.linalg.norm(aims, axis=-1, keepdims=True)
    offsets, shares = gauss(nodes[2], -0.5, 0.5)
    rows, columns = (np.add.outer(np.arange(count), offsets).ravel() for count in view.shape)
    points = view.pixel_centre(rows[:, None], columns).reshape(-1, 3)
    images = np.zeros((2, len(points)))
    for layer in range(layers.shape[1]):
        for z, thickness in zip(*gauss(nodes[1], *edges[layer : layer + 2]), strict=True):
            site = source + incoming * (z - source[2]) / incoming[..., 2:]
            distance = np.linalg.norm(points - site, axis=-1)
            outgoing = (points - site) / distance[..., None]
            angle = np.arccos(np.clip((incoming * outgoing).sum(-1), -1, 1))
            before = np.diff(np.minimum(edges, z)) @ losses[1][:, 0] / incoming[..., 2]
            reaching = (
                photons * np.exp(-before) * thickness / incoming[..., 2] * outgoing[..., 2] / distance**2
            )
            for kind in range(2):
                after = (
                    np.interp(angle, angles, np.diff(np.maximum(edges, z)) @ losses[kind]) / outgoing[..., 2]
                )
                scattered = np.interp(angle, angles, layers[:, layer] @ sections[kind] * kept[kind])
                images[kind] += (reaching * scattered * np.exp(-after)).sum(0)
    images = images.reshape(2, view.shape[0], nodes[2], view.shape[1], nodes[2])
    return np.einsum("kracb,a,b->krc", images, shares, shares) * np.prod(view.spacing_mm) * energy_kev


class Layered:
    """A block of three layers of water and a calcium salt, in a cone of 50 keV along z."""

    block_mm, formulas, kev = (120, 120, 60), ("H2O", "CaCO3"), 50
    layers = np.array([[0.9, 0.2, 0.5], [0.0, 0.4, 0.1]])
    grid = GridSpec((3, 2, 2), (60, 60, 20), (-30, -30, -20))
    view = DetectorGeometry((0, 0, -500), (-35, -20, 90), (1, 0, 0), (0, 1, 0), (35, 40), (2, 3))

    @property
    def densities(self):
        return np.tile(self.layers[..., None, None], (2, 2))

    def prepare(self, method, **where):
        materials = [Material(formula, 1) for formula in self.formulas]
        spec = TransportSpec(dpt.Spectrum([self.kev], [1]), materials, method=method, by_kind=True)
        return prepare_transport(self.grid, self.view, spec, **where)

    def integrate(self, layers):
        return single_scatter(self.block_mm, layers, self.formulas, self.view, self.kev, (16, 4, 6))


LAYERED = Layered()
_RUNS = 20


def _estimate_gradient(workspace, densities, seeds, histories, summary):
    gradients = (
        differentiate(workspace, densities, seeds, histories // _RUNS, seed) for seed in range(_RUNS)
    )
    return mean_and_error([summary(gradient) for gradient in gradients])


@cache
def _slopes_of_single_scatter():
    """Return the seeds, and the quadrature's derivative to each material in each layer."""
    seeds = np.random.default_rng(0).uniform(0.5, 1.5, (3, *LAYERED.view.shape))
    seeds[2] = 0
    layers, steps = LAYERED.layers / 3, 1e-5 * np.eye(6).reshape(6, 2, 3)
    before, *after = (np.vdot(LAYERED.integrate(layers + step), seeds[:2]) for step in [0, *steps])
    return seeds, (np.array(after) - before) / 1e-5


def compare_single_scatter(method, histories):
    """Return the VJP, the quadrature's derivative and the VJP's standard error, for 2 materials in 3 layers.

    The block is thinned, so that what matter adds does not cancel what it takes away. One of the six is the
    derivative to a material that the layer lacks.
    """
    seeds, expected = _slopes_of_single_scatter()
    workspace = LAYERED.prepare(method, device="cpu")
    found, error = _estimate_gradient(
        workspace, LAYERED.densities / 3, seeds, histories, lambda g: g.sum(axis=(2, 3)).ravel()
    )
    return found, expected, error


def _changed_body(method):
    """Return a workspace, densities, three changes of them, and the seeds of the pixels.

    The changes are of the water in the beam, of the bone, and of water beside the beam, which only photons
    that have already scattered can reach.
    """
    grid = GridSpec((4, 4, 4), (40, 40, 45), (-60, -60, -67.5))
    view = DetectorGeometry((0, 0, -900), (-60, -60, 110), (1, 0, 0), (0, 1, 0), (60, 60), (3, 3))
    spec = TransportSpec(dpt.Spectrum([45, 90], [2, 1]), ["water", "bone"], method=method)
    workspace = prepare_transport(grid, view, spec, collimator=Collimator(80, 80), device="cpu")
    densities, changes = np.zeros((2, *grid.shape)), np.zeros((3, 2, *grid.shape))
    densities[0], densities[1, 1:3] = 1, 0.3
    changes[0, 0, :, 1:3, 1:3], changes[1, 1, 1:3], changes[2, 0, 2:] = 0.1, 0.08, 0.28
    changes[2, 0, :, 1:3, 1:3] = 0
    seeds = np.random.default_rng(0).uniform(0.5, 1.5, view.shape)
    # Water beside the beam brightens the middle pixel and darkens the others, which would cancel.
    seeds[1, 1] = -0.2
    return workspace, densities, changes, seeds


@cache
def _differences_of_all_orders(step):
    """Shorter steps take more histories, so that the noise stays the same."""
    workspace, densities, changes, seeds = _changed_body("analogue")
    changes, histories = step * changes, int(5e6 / step**2)

    def score(values, run):
        return np.vdot(follow(workspace, values, histories // _RUNS, run).signal, seeds) / step

    return mean_and_error(
        [
            [(score(densities + c, run) - score(densities - c, run)) / 2 for c in changes]
            for run in range(_RUNS)
        ]
    )


def compare_all_orders(method, histories, step=1.0):
    """Return the VJP along three changes, the analogue signal's central differences, and their error."""
    workspace, densities, changes, seeds = _changed_body(method)
    found, error = _estimate_gradient(
        workspace, densities, seeds, histories, lambda gradient: np.tensordot(changes, gradient, 4)
    )
    expected, its_error = _differences_of_all_orders(step)
    return found, expected, np.hypot(error, its_error)
