"""The rendering job, on inputs that trip other renderers."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from scipy.ndimage import center_of_mass
from support.devices import targets

import dpt
from dpt.backends import Formula
from dpt.contracts import ContractError
from dpt.geometry import DetectorGeometry, carm_view, se3_exp, views_from_astra, views_to_astra
from dpt.projection import _batches
from dpt.volumes import GridSpec

GRID = GridSpec((21, 31, 41), (1.0, 1.5, 2.0), (-20, -22.5, -20))


def block(value=0.02, units="per_mm", grid=GRID):
    return dpt.Volume(np.full(grid.shape, value), grid, units)


def bead(ix, iy, iz):
    values = np.zeros(GRID.shape)
    values[iz, iy, ix] = 1
    return dpt.Volume(values, GRID, "per_mm"), (GRID.affine @ (ix, iy, iz, 1))[:3]


@pytest.mark.parametrize("integration", ["joseph", "cell_gauss", "midpoint"])
def test_one_bright_voxel_lands_on_its_analytic_projection(integration):
    volume, position = bead(30, 7, 14)
    pose = se3_exp((1, -2, 3, 0.1, 0.2, -0.3))
    view = carm_view(30, 10, shape=(260, 300), spacing_mm=(0.25, 0.3))
    image = dpt.render(volume, view, pose, integration=integration)
    assert center_of_mass(image) == pytest.approx(view.project((pose @ (*position, 1))[:3]), abs=0.02)


@pytest.mark.parametrize(
    ("view", "position", "side"),
    [
        (carm_view(0), (35, 15, 10), +1),
        (carm_view(180, mirror=True), (35, 15, 10), +1),
        (carm_view(90), (20, 28, 10), +1),
        (carm_view(-90), (20, 28, 10), -1),
    ],
    ids=[
        "left is on the right in PA",
        "and in AP",
        "the back is on the right in LAO",
        "and on the left in RAO",
    ],
)
def test_beads_are_where_a_radiologist_expects(view, position, side):
    column = center_of_mass(dpt.render(bead(*position)[0], view))[1]
    assert side * (column - 255.5) > 10


def test_shapes_follow_the_views_and_poses():
    views = [carm_view(angle, shape=(5, 8), spacing_mm=(7, 9)) for angle in (0, 50)]
    poses = np.array([np.eye(4), se3_exp((3, 0, 0, 0, 0.4, 0))])
    stack = dpt.render(block(), views, poses)
    assert (stack.shape, stack.dtype, dpt.render(block(), views[:1]).shape) == (
        (2, 5, 8),
        np.float32,
        (1, 5, 8),
    )
    np.testing.assert_array_equal(stack[1], dpt.render(block(), views[1], poses[1]))


def test_hu_map_to_physical_depths_whatever_else_the_volume_holds():
    ray = carm_view(shape=(1, 1))
    depths = [dpt.render(block(hu, "hu"), ray).item() for hu in (-3024, -1000, -900, -800, 0)]
    assert depths == pytest.approx(np.array([0, 0, 0.1, 0.2, 1]) * 0.01929 * 46.5, rel=1e-5)
    metal = block(0, "hu")
    metal.values[0, 0, 0] = 30_000
    assert dpt.render(metal, ray).item() == depths[-1]


def test_thick_slices_on_fine_pixels_leave_no_stripes():
    grid = GridSpec((24, 100, 100), (0.7, 0.7, 2.5), (-34.65, -34.65, -28.75))
    ramp = np.broadcast_to(np.linspace(0.01, 0.03, 24)[:, None, None], grid.shape)
    image = dpt.render(
        dpt.Volume(ramp, grid, "per_mm"), carm_view(10, 5, shape=(200, 8), spacing_mm=(0.2, 0.2))
    )
    steps = np.diff(image[:, 4])
    assert np.abs(np.diff(steps)).max() < 0.01 * np.abs(steps).mean()


def _facing(source_y, detector_y, x=0.0, pitch=1.0):
    return DetectorGeometry(
        (x, source_y, 0), (x, detector_y, 0), (1, 0, 0), (0, 0, 1), (pitch, pitch), (8, 8)
    )


@pytest.mark.parametrize(
    ("grid", "view", "reason"),
    [
        (GRID, _facing(100, 1100), "behind the source"),
        (GRID, _facing(-1000, -100), "beyond the detector"),
        (GRID, _facing(-800, 200, x=300), "off to one side"),
        (
            GridSpec((9, 9, 9), (9, 9, 9), (50, 50, 50)),
            _facing(-0.8, 0.2, pitch=1e-3),
            "view is likely in metres",
        ),
        (GridSpec((9, 9, 9), (1e-3,) * 3, (-0.1, 0, 0)), _facing(-800, 200), "volume is likely in metres"),
    ],
)
def test_a_view_that_misses_says_why(grid, view, reason):
    with pytest.warns(UserWarning, match=reason):
        assert not dpt.render(block(grid=grid), view).any()


@pytest.mark.filterwarnings("error")
def test_air_is_not_mistaken_for_a_miss():
    assert not dpt.render(block(0), carm_view(shape=(8, 8))).any()


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"volume": np.ones((3, 3, 3))}, "Volume is needed"),
        ({"volume": block(np.nan)}, "is nan"),
        ({"volume": block(5, "unknown")}, "units"),
        ({"pose": 2 * np.eye(4)}, "pose"),
        ({"pose": se3_exp((1, 2, 3, 0, 0, 0)).T}, "transposed"),
        ({"pose": np.array([np.eye(4)] * 3)}, "pose has shape"),
        ({"views": "ap"}, "DetectorGeometry"),
        ({"callback": 3}, "a function is needed"),
    ],
)
def test_bad_input_is_named(arguments, match):
    with pytest.raises(ContractError, match=match):
        dpt.render(**{"volume": block(), "views": carm_view(shape=(4, 4))} | arguments)


def noisy_ct(dtype, shape=(19, 35, 43)):
    hu = np.random.default_rng(0).uniform(-1300, 2000, shape).astype(dtype)
    return dpt.Volume(hu, GridSpec(shape, (1, 1.2, 2), (-21.1, -20.3, -18.2)), "hu")


def around(shape=(9, 14), pitch=4.0):
    angles = [(20, 0), (100, 0), (3, 2), (44, -9), (93, 5), (200, 80), (315, 36)]
    return [carm_view(*pair, shape=shape, spacing_mm=(pitch, pitch)) for pair in angles]


@pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION))
@pytest.mark.parametrize("dtype", [np.int16, np.float32, ">f8"])
def test_hu_give_the_image_of_their_attenuation(backend, device, dtype):
    ct, options = noisy_ct(dtype), {"backend": backend, "device": device}
    converted = dpt.Volume(ct.attenuation(), ct.grid, "per_mm")
    views = around((5, 6), 9.0)
    np.testing.assert_array_equal(dpt.render(ct, views, **options), dpt.render(converted, views, **options))


@pytest.mark.parametrize("integration", ["joseph", "midpoint"])
@pytest.mark.parametrize("dtype", [np.int16, np.float32])
@pytest.mark.parametrize("units", ["hu", "per_mm"])
@pytest.mark.parametrize(("shape", "pixels"), [((19, 35, 43), 48), ((40, 3, 5), 50), ((90, 80, 70), 3)])
def test_stored_values_are_read_alike_by_dense_and_sparse_rays(shape, pixels, units, dtype, integration):
    ct = noisy_ct(dtype, shape)
    stored, views = dpt.Volume(ct.values, ct.grid, units), around((pixels, pixels), 70 / pixels)
    converted = dpt.Volume(stored.attenuation(), ct.grid, "per_mm")
    images = [dpt.render(volume, views, integration=integration) for volume in (stored, converted)]
    np.testing.assert_array_equal(*images)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION))
def test_a_volume_changed_in_place_is_read_and_checked_anew(backend, device):
    ct, ray = noisy_ct(np.float32), carm_view(shape=(1, 1))
    render = partial(dpt.render, ct, ray, backend=backend, device=device)
    render()
    ct.values[:] = 0
    water = pytest.approx(0.01929 * 35 * 1.2, rel=1e-5)
    assert render().item() == water
    # The ray passes far from this voxel.
    for value in (np.nan, np.inf):
        ct.values[0, 0, 2] = value
        with pytest.raises(ContractError, match=rf"mu\[2\] is {value}; finite values are needed"):
            render()
    ct.values[0, 0, 2] = -np.inf
    assert render().item() == water


def test_batches_change_nothing_and_are_reported(monkeypatch):
    ct, views = noisy_ct(np.int16), around()
    poses = [se3_exp((0, 0, shift, 0, 0, 0)) for shift in (0, 3, 900, 5, 900, 1, 2)]
    calls, stacks = [], []
    for rays in (_batches.RAYS_PER_BATCH, 2 * views[0].pixels):
        monkeypatch.setattr(_batches, "RAYS_PER_BATCH", rays)
        with pytest.warns(UserWarning, match="all rays of view 2 miss") as caught:
            stacks.append(dpt.render(ct, views, poses, callback=lambda *call: calls.append(call)))
        assert len(caught) == 1
    np.testing.assert_array_equal(*stacks)
    assert calls == [(7, 7), (2, 7), (4, 7), (6, 7), (7, 7)]


def test_a_repeated_call_prepares_nothing(monkeypatch):
    first = dpt.render(noisy_ct(np.int16), around())
    monkeypatch.setattr(_batches, "prepare_projection", lambda *_, **__: pytest.fail("prepared again"))
    np.testing.assert_array_equal(dpt.render(noisy_ct(np.int16), around()), first)


def test_threads_that_render_the_same_views_do_not_disturb_each_other():
    ct, views = noisy_ct(np.float32), around((60, 60), 1.0)
    poses = [se3_exp((shift, 0, 0, 0, 0, 0)) for shift in range(12)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(partial(dpt.render, ct, views), poses))
    np.testing.assert_array_equal(together, [dpt.render(ct, views, pose) for pose in poses])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("beyond_mm", [0, -9, 12])
def test_a_virtual_detector_gets_the_image_of_a_real_one(beyond_mm):
    ct, real = noisy_ct(np.float32), around()
    vectors = views_to_astra(real).reshape(-1, 4, 3)
    shrink = (850 + beyond_mm) / np.linalg.norm(vectors[:, 1] - vectors[:, 0], axis=1)[:, None, None]
    vectors[:, 1:] *= shrink
    vectors[:, 1:2] += (1 - shrink) * vectors[:, :1]
    virtual = views_from_astra(vectors.reshape(-1, 12), shape=real[0].shape)
    np.testing.assert_allclose(dpt.render(ct, virtual), dpt.render(ct, real), atol=1e-5)


def test_a_detector_under_the_object_leaves_out_the_table():
    depth = dpt.render(block(), _facing(-800, 20))[0, 0]
    assert depth == pytest.approx(0.02 * (23.25 + 20))


def blobs(shape, seed=0):
    """Labels 0 to 7 and 250, in patches a few voxels wide."""
    coarse = np.random.default_rng(seed).choice(
        [0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 250], [n // 3 + 1 for n in shape]
    )
    return np.ascontiguousarray(coarse[np.ix_(*(np.arange(n) // 3 for n in shape))], np.uint8)


def masks_of(labels, ids, views, **options):
    masks = (dpt.Volume(np.float32(labels.values == one), labels.grid, "per_mm") for one in ids)
    return np.stack([dpt.render(mask, views, **options) for mask in masks], axis=-3)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.LABEL_PROJECTION))
@pytest.mark.parametrize(("integration", "numerics"), [("joseph", "fast"), ("cell_gauss", "exact")])
def test_label_images_are_the_depths_of_their_masks(backend, device, integration, numerics):
    ct, ids, views = noisy_ct(np.int16), [250, 3, 0, 77], around((4, 5), 9.0)
    labels = dpt.Volume(blobs(ct.grid.shape), ct.grid, "unknown")
    rule, where = {"integration": integration, "numerics": numerics}, {"backend": backend, "device": device}
    depths, lengths = dpt.render(ct, views, labels=labels, label_ids=ids, **rule, **where)
    np.testing.assert_array_equal(depths, dpt.render(ct, views, **rule, **where))
    np.testing.assert_allclose(lengths, masks_of(labels, ids, views, **rule), atol=1e-3)


@pytest.mark.parametrize("integration", ["joseph", "midpoint"])
@pytest.mark.parametrize(
    ("shape", "pixels"),
    [((19, 35, 43), 48), ((40, 3, 5), 50), ((1, 60, 17), 33), ((90, 80, 70), 3), ((70, 70, 150), 30)],
)
def test_labels_are_read_alike_by_dense_and_sparse_rays(shape, pixels, integration):
    ct, views = noisy_ct(np.float32, shape), around((pixels, pixels), 2 * max(shape) / pixels)
    labels, rule = (
        dpt.Volume(blobs(shape, 1), ct.grid, "unknown"),
        {"integration": integration, "samples_per_ray": 60},
    )
    with warnings.catch_warnings(action="ignore"):
        lengths = dpt.render(ct, views, labels=labels, label_ids=[1, 2, 250], **rule)[1]
        np.testing.assert_allclose(lengths, masks_of(labels, [1, 2, 250], views, **rule), atol=2e-3)


def test_a_labelled_slab_has_its_thickness_on_any_grid_and_in_any_type():
    grid, ray = GridSpec((3, 10, 3), (9, 0.5, 9), (-9, 3, -9)), carm_view(shape=(1, 1))
    values = np.zeros(grid.shape)
    values[:, 2:6], values[:, 6:] = 1000, 2
    labels = dpt.Volume(values, grid, "unknown")
    depth, lengths = dpt.render(block(), ray, labels=labels, label_ids=[1000, 2])
    assert (depth.item(), *lengths.ravel()) == pytest.approx([0.02 * 46.5, 2, 2])
    labels.values[:, 2:6] = 3
    assert dpt.render(block(), ray, labels=labels)[1].ravel() == pytest.approx([0, 2, 2])


@pytest.mark.parametrize(
    ("arguments", "match"),
    [
        ({"label_ids": [1]}, "without `labels`"),
        ({"labels": np.ones(GRID.shape)}, "Volume is needed"),
        ({"labels": block(0.5)}, "fractions"),
        ({"labels": block(np.nan)}, "fractions or NaN"),
        ({"labels": block(1), "label_ids": [1, 1]}, "different ones"),
        ({"labels": block(300)}, "1 to 255"),
    ],
)
def test_bad_labels_are_named(arguments, match):
    with pytest.raises(ContractError, match=match):
        dpt.render(block(), carm_view(shape=(4, 4)), **arguments)


@pytest.mark.parametrize(("backend", "device"), targets(Formula.PROJECTION, reference=False))
@pytest.mark.parametrize("units", ["hu", "per_mm"])
@pytest.mark.parametrize(("pixels", "tilt"), [(1, 0), (64, 0), (64, 20)])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_rays_read_in_a_large_volume_is_named(backend, device, units, pixels, tilt, value):
    values = np.full((65, 65, 65), -1000 if units == "hu" else 0, np.float32)
    values[32, 32, 32] = value
    volume = dpt.Volume(values, GridSpec(values.shape, (1, 1, 1), (-32,) * 3), units)
    with pytest.raises(ContractError, match=rf"mu\[137312\] is {value}"):
        dpt.render(
            volume,
            carm_view(0, tilt, shape=(pixels, pixels), spacing_mm=(0.5, 0.5)),
            backend=backend,
            device=device,
        )
