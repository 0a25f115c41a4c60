"""Meshes in `simulate`, against chords in closed form."""

import numpy as np
import pytest
import trimesh
from scipy.spatial.transform import Rotation
from support.meshes import cut_ball, cut_cylinder, from_trimesh, make_ball, make_box, make_wire

import dpt
from dpt._simulation.scatter_instruments import InstrumentVoxels
from dpt.contracts import ContractError
from dpt.geometry import CylindricalGeometry, DetectorGeometry, ParallelGeometry
from dpt.projection import _batches
from dpt.spectral import Material
from dpt.volumes import GridSpec

LINE = dpt.Spectrum(70.0, 1e6)
GRID = GridSpec((8, 8, 8), (10, 10, 10), (-35, -35, -35))
VACUUM, WATER = (dpt.Volume(np.full(GRID.shape, hu, "i2"), GRID, "hu") for hu in (-1000, 0))
DETECTOR = (-47.5, -39.5, 200), (1, 0, 0), (0, 1, 0), (1, 1), (80, 96)
CONE, PARALLEL = DetectorGeometry((10, -20, -600), *DETECTOR), ParallelGeometry((0, 0, 1), *DETECTOR)
CYLINDER = CylindricalGeometry((0, 0, -600), *DETECTOR, 800)
CUBE = from_trimesh(make_box((-10, -10, -10), (10, 10, 10)))
every_view = pytest.mark.parametrize("view", [CONE, PARALLEL, CYLINDER], ids=["cone", "parallel", "cylinder"])


def per_mm(name):
    return float(Material(name).mass_attenuation(70.0)) * Material(name).density_g_cm3 / 10


def make_pose(shift=(0, 0, 0), turn=(0, 0, 0)):
    pose = np.eye(4)
    pose[:3, :3], pose[:3, 3] = Rotation.from_rotvec(turn).as_matrix(), shift
    return pose


def measure_depths(volume, views, instruments=(), **options):
    signal = dpt.simulate(volume, views, LINE, instruments=instruments, **options)
    return -np.log(signal.astype(float) / LINE.open_beam())


def measure_chords(mesh, view, pose=None):
    return measure_depths(VACUUM, view, dpt.Instrument(mesh, "Ti", pose)) / per_mm("Ti")


@every_view
def test_a_ball_lies_between_the_balls_inside_and_round_its_mesh(view):
    (mesh, inner), centre = make_ball(20), np.array([4.0, -3, 30])
    chords = measure_chords(mesh, view, make_pose(centre, (0.3, 1, -2)))
    assert (chords > cut_ball(view, centre, inner) - 1e-3).all()
    assert (chords < cut_ball(view, centre, 20) + 1e-3).all()


@every_view
def test_an_oblique_wire_lies_between_the_cylinders_inside_and_round_its_mesh(view):
    ends = (-25, -22, -90), (28, 19, 110)
    mesh, inner = make_wire(0.8, *ends)
    chords = measure_chords(mesh, view)
    assert np.count_nonzero(chords > 1) > 80
    assert (chords > cut_cylinder(view, *ends, inner) - 1e-3).all()
    assert (chords < cut_cylinder(view, *ends, 0.8) + 1e-3).all()


def test_rays_through_edges_and_vertices_cross_once():
    view = ParallelGeometry((0, 0, 1), (-12, -12, 90), (1, 0, 0), (0, 1, 0), (1, 1), (25, 25))
    corners = np.vstack([np.eye(3), -np.eye(3)]) * 10
    octahedron = from_trimesh(trimesh.convex.convex_hull(corners))
    x, y = np.abs(np.indices(view.shape) - 12)
    np.testing.assert_allclose(measure_chords(octahedron, view), 2 * np.maximum(10 - x - y, 0), atol=1e-3)
    np.testing.assert_allclose(measure_chords(CUBE, view)[3:-3, 3:-3], 20, atol=1e-3)


def test_shells_are_united_or_hollow_however_many_a_ray_crosses():
    cavity = make_box((-3, -3, -4), (3, 3, 1))
    cavity.invert()
    plates = [make_box((-9, -9, 20 + z), (9, 9, 20.25 + z)) for z in range(40)]
    shells = make_box((-9, -9, -9), (9, 9, 5)), make_box((-8, -8, 2), (8, 8, 12)), cavity, *plates
    mesh = from_trimesh(*shells)
    assert measure_chords(mesh, PARALLEL)[40, 48] == pytest.approx(21 - 5 + 10, abs=1e-3)
    inside_out = dpt.Mesh(mesh.vertices_mm, mesh.triangles[:, ::-1])
    np.testing.assert_allclose(measure_chords(inside_out, CONE), measure_chords(mesh, CONE), atol=1e-3)


def test_a_ray_ends_at_the_source_and_at_the_pixel():
    long = from_trimesh(make_box((-90, -90, -700), (90, 90, -595)), make_box((-90, -90, 197), (90, 90, 300)))
    assert measure_chords(long, CONE)[20, 57] == pytest.approx(5 + 3, abs=1e-3)


@pytest.mark.parametrize("backend", ["simd", "reference"])
@pytest.mark.parametrize("integration", ["joseph", "cell_gauss"])
def test_a_mesh_displaces_the_tissue_that_it_fills(backend, integration):
    view, options = CONE.bin(4), {"backend": backend, "integration": integration}
    ball = make_ball(20)[0]
    added = measure_depths(WATER, view, dpt.Instrument(ball, "Ti"), **options) - measure_depths(WATER, view)
    np.testing.assert_allclose(
        added, measure_chords(ball, view) * (per_mm("Ti") - per_mm("water")), atol=1e-3
    )


@pytest.mark.filterwarnings("ignore:the detector cuts")
def test_what_is_displaced_is_the_bone_and_labels_there_and_nothing_outside_the_grid(monkeypatch):
    values = np.random.default_rng(0).uniform(-1000, 1800, GRID.shape)
    labels = dpt.Volume(np.random.default_rng(1).integers(0, 2, GRID.shape), GRID, "unknown")
    volume = dpt.Volume(values, GRID, "hu")
    options = {"labels": labels, "materials": {1: "Al"}, "integration": "cell_gauss"}
    slab = dpt.Instrument(from_trimesh(make_box((-90, -90, 5), (90, 90, 70))), "PMMA")
    # A detector on the slab's face sees the tissue in front of it, if it is taken to be real.
    monkeypatch.setattr("dpt._simulation.job.move_virtual_detector", lambda volume, views, poses: views)
    cut, whole = (DetectorGeometry((0, 0, -1e6), (-20, -20, z), *DETECTOR[1:4], (40, 40)) for z in (5, 200))
    expected = measure_depths(volume, cut, **options) + 65 * per_mm("PMMA")
    np.testing.assert_allclose(measure_depths(volume, whole, slab, **options), expected, atol=2e-3)


def test_the_last_of_overlapping_instruments_stays():
    first, second = dpt.Instrument(CUBE, "Al"), dpt.Instrument(CUBE, "Ti", make_pose((0, 0, 15)))
    for order, al_mm, ti_mm in (((first, second), 15, 20), ((second, first), 20, 15)):
        expected = al_mm * per_mm("Al") + ti_mm * per_mm("Ti") + 45 * per_mm("water")
        assert measure_depths(WATER, PARALLEL, order)[40, 48] == pytest.approx(expected, abs=1e-3)


def test_an_instrument_moves_with_the_volume_and_on_its_own_in_any_batches(monkeypatch):
    mesh, inner = make_ball(8)
    own = [make_pose((5 * k, 3, -k), (k, 0, 1)) for k in range(3)]
    moves = [make_pose((0, -4 * k, 9), (0.2, 0.5 * k, 1)) for k in range(3)]
    monkeypatch.setattr(_batches, "RAYS_PER_BATCH", 2 * CONE.pixels)
    added = measure_depths(WATER, [CONE] * 3, dpt.Instrument(mesh, "Ti", own), pose=moves)
    chords = (added - measure_depths(WATER, [CONE] * 3, pose=moves)) / (per_mm("Ti") - per_mm("water"))
    for found, centre in zip(chords, (np.array(moves) @ own)[:, :3, 3], strict=True):
        assert (found > cut_ball(CONE, centre, inner) - 2e-3).all()
        assert (found < cut_ball(CONE, centre, 8) + 2e-3).all()


def test_an_instrument_hardens_the_beam():
    beam, steel = dpt.Spectrum([40, 100], [700, 300]), Material("steel")
    plate = dpt.Instrument(from_trimesh(make_box((-9, -9, 0), (9, 9, 2))), "steel")
    passed = beam.photons * np.exp(-0.2 * 8.0 * steel.mass_attenuation(beam.energies_kev))
    signal = dpt.simulate(VACUUM, PARALLEL, beam, instruments=[plate])
    assert signal[40, 48] == pytest.approx(passed @ beam.energies_kev, rel=1e-4)


def test_an_instrument_out_of_sight_is_told_with_its_place():
    with pytest.warns(UserWarning, match=r"no ray crosses instrument 0.*20 mm across and at \(900, 0, 0\)"):
        depths = measure_depths(WATER, CONE, dpt.Instrument(CUBE, "Ti", make_pose((900, 0, 0))))
    np.testing.assert_array_equal(depths, measure_depths(WATER, CONE))


def test_scatter_that_lacks_a_large_instrument_is_told():
    none = dpt.Scatter(*np.zeros((2, *CONE.shape), "f4"), *np.zeros(3))
    with pytest.warns(UserWarning, match=r"instruments stop \d+% of the beam"):
        measure_depths(WATER, CONE, dpt.Instrument(make_ball(25)[0], "steel"), scatter=none)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: dpt.Mesh(CUBE.vertices_mm, CUBE.triangles[1:]), r"open along 3 edges, such as at \("),
        (lambda: dpt.Mesh(CUBE.vertices_mm, [CUBE.triangles[0, ::-1], *CUBE.triangles[1:]]), "opposite ways"),
        (lambda: dpt.Mesh(np.eye(3), [[0, 1, 2], [2, 1, 0]]), "encloses no volume"),
        (lambda: dpt.Mesh(np.eye(3), [[0, 1, 1]]), "encloses no volume"),
        (lambda: dpt.Mesh(CUBE.vertices_mm, CUBE.triangles + 1), "integers from 0 to 7"),
        (lambda: dpt.Mesh(CUBE.vertices_mm * np.nan, CUBE.triangles), "vertices_mm"),
        (lambda: dpt.Mesh(CUBE.vertices_mm, [[0, 1, 2, 3]]), "rows of three"),
        (lambda: dpt.Instrument("wire.stl", "Ti"), "load_mesh"),
        (lambda: dpt.Instrument(CUBE, "stel"), "steel"),
        (lambda: dpt.Instrument(CUBE, "Ti", np.diag([2, 2, 2, 1])), "pose"),
        (lambda: measure_depths(WATER, CONE, [CUBE]), r"instruments\[0\] is a Mesh"),
        (lambda: measure_depths(WATER, CONE, dpt.Instrument(CUBE, "Ti", [np.eye(4)] * 2)), "has 2 poses"),
    ],
)
def test_bad_input_gets_one_line(make, words):
    with pytest.raises(ContractError, match=words) as caught:
        make()
    assert "\n" not in str(caught.value)


@pytest.mark.cuda
def test_cuda_gives_the_same_image():
    ball, view = dpt.Instrument(make_ball(20, 1)[0], "Ti"), CONE.bin(8)
    on_cuda, on_cpu = (measure_depths(WATER, view, ball, device=one) for one in ("cuda:0", "cpu"))
    np.testing.assert_allclose(on_cuda, on_cpu, atol=1e-3)


def test_an_instrument_scatters_as_the_same_solid_in_labels_does():
    block = dpt.Instrument(from_trimesh(make_box((-20, -30, -10), (30, 10, 10))), "steel")
    inside = np.zeros(GRID.shape, np.uint8)
    inside[3:5, 1:5, 2:7] = 1
    as_labels = {"labels": dpt.Volume(inside, GRID, "unknown"), "materials": {1: "steel"}}
    meshed, labelled, without = (
        dpt.simulate_scatter(WATER, CONE.bin(8), LINE, histories=100_000, **scene).signal
        for scene in ({"instruments": block}, as_labels, {})
    )
    np.testing.assert_allclose(meshed, labelled, rtol=0.02)
    assert meshed.mean() < 0.9 * without.mean()


def test_a_lead_plate_outside_the_grid_stops_scatter_in_the_views_where_it_is_there():
    plate = from_trimesh(make_box((0, -60, 195), (60, 60, 198)))
    lead = dpt.Instrument(plate, "lead", [np.eye(4), make_pose((-60, 0, 0))])
    views = [CONE.bin(8)] * 2
    bare = dpt.simulate(WATER, views, LINE, scatter=True) - dpt.simulate(WATER, views, LINE)
    found = dpt.simulate(WATER, views, LINE, instruments=lead, scatter=True)
    shares = (found - dpt.simulate(WATER, views, LINE, instruments=lead)) / bare
    assert shares[0, :, 9:].mean() < 0.05 and shares[1, :, :3].mean() < 0.05
    assert shares[0, :, :3].mean() == pytest.approx(1, abs=0.05)


def test_an_oblique_wire_keeps_its_mass_in_a_sheared_grid():
    grid = GridSpec((8, 8, 8), (4, 4, 5), (-14, -14, -17), [[1, 0, 0], [0, 1, 0.3], [0, 0, 0.91**0.5]])
    rod = trimesh.creation.cylinder(radius=0.8, height=90)
    wire = dpt.Instrument(from_trimesh(rod), "steel", make_pose((3, 2, 1), (0.7, 0.4, 0)))
    voxels = InstrumentVoxels([wire], grid, (Material("water"),), np.zeros((1, 512), np.float32))
    mass = voxels.densities(0)[1].sum() * np.linalg.det(voxels.grid.affine)
    assert mass == pytest.approx(8.0 * rod.volume, rel=0.02)
