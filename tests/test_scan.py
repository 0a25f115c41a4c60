"""The one scan and its lazy stack, against NumPy on arrays in memory."""

import numpy as np
import pytest

from dpt._scan import Scan, Stack, as_scan, stack
from dpt.contracts import ContractError
from dpt.geometry import circular_views

VALUES = np.random.default_rng(5).uniform(0.1, 2, (9, 11, 14)).astype(np.float32)
VIEWS = circular_views(
    np.arange(9) * 40.0,
    shape=(11, 14),
    spacing_mm=(1, 2),
    source_to_isocentre_mm=90,
    source_to_detector_mm=150,
)
KEYS = [
    np.s_[:],
    np.s_[3],
    np.s_[-1, -2, 0],
    np.s_[::-2, 1:5, ::3],
    np.s_[..., ::-1],
    np.s_[[4, 0, 0, 2, 3]],
    np.s_[:, [3, 1, 4]],
    np.s_[1:4, ::-3],
    np.s_[1:, 1::2, [2, 0]],
    np.s_[4:4],
]


@pytest.fixture(autouse=True, params=[30, 2**21])
def block_pixels(request, monkeypatch):
    monkeypatch.setattr(stack, "BLOCK_PIXELS", request.param)


def counted():
    beam = np.linspace(900, 1100, 11 * 14, dtype=np.float32).reshape(11, 14)
    mask = np.broadcast_to(np.arange(14) != 3, VALUES.shape)
    return Scan(VALUES, VIEWS, beam * np.exp(-VALUES), beam, mask=mask)


@pytest.mark.parametrize("key", KEYS, ids=str)
def test_a_value_is_the_same_however_it_is_asked_for(key):
    def add_row_above(block, views, rows):
        block[:, 1:] += block[:, :-1].copy()
        return block

    lazy, before = Stack.of(VALUES), VALUES.copy()
    for derived, expected in [
        (lazy, VALUES),
        (Stack(VALUES.shape, lambda *index: VALUES[index]), VALUES),
        (lazy.transpose(), VALUES.swapaxes(1, 2)),
        (
            lazy.select(np.array([8, 1, 2, 3, 3, 5]), np.s_[1:], np.s_[::2]),
            VALUES[[8, 1, 2, 3, 3, 5], 1:, ::2],
        ),
        (lazy.bin(2, 3), VALUES[:, :10, :12].reshape(9, 5, 2, 4, 3).mean((2, 4))),
        (lazy.map_rows(add_row_above, halo=1), add_row_above(VALUES.copy(), None, None)),
    ]:
        found = derived[key]
        np.testing.assert_allclose(found, expected[key], rtol=1e-6, strict=True)
        assert not np.shares_memory(found, VALUES)
    np.testing.assert_array_equal(VALUES, before)


def test_the_views_follow_the_pixels():
    scan = counted().select(np.s_[1::2], np.s_[1:], np.s_[2:]).bin(3, 5, centred=True).transpose()
    assert scan.depths.shape == scan.counts.shape == scan.mask.shape == (4, 2, 3)
    # The pixel is rows 4 to 6 and columns 8 to 12 of view 3.
    np.testing.assert_allclose(scan.views[1].pixel_centre(1, 1), VIEWS[3].pixel_centre(5, 10), atol=1e-9)
    assert scan.depths[1, 1, 1] == pytest.approx(VALUES[3, 4:7, 8:13].mean())
    assert scan.open_beam[1, 1] == pytest.approx(counted().open_beam[4:7, 8:13].sum())


def test_a_correction_keeps_the_counts_and_masks_what_it_adds():
    def widen(block, views, rows):
        return np.pad(1.5 * block, ((0, 0), (0, 0), (2, 1)))

    scan = counted().map_rows(widen, added_columns=(2, 1)).load()
    np.testing.assert_array_equal(scan.counts[..., 2:-1], counted().counts)
    np.testing.assert_allclose(np.log(scan.open_beam / scan.counts), widen(VALUES, None, None), atol=1e-5)
    assert np.flatnonzero(~scan.mask[0, 0]).tolist() == [0, 1, 5, 16]
    np.testing.assert_allclose(scan.views[2].pixel_centre(4, 2), VIEWS[2].pixel_centre(4, 0), atol=1e-9)


def test_a_job_gets_the_mask_as_weights_only_if_it_uses_masks():
    assert as_scan(counted()).weights is None
    np.testing.assert_array_equal(as_scan(counted(), weights=2, uses_masks=True).weights, 2 * counted().mask)
    with pytest.raises(ContractError, match="`views` is missing"):
        as_scan(VALUES)


def test_the_identity_follows_the_measurements():
    assert (
        counted().identity
        == as_scan(None, VIEWS, counts=counted().counts, open_beam=counted().open_beam).identity
    )
    assert counted().identity != counted().select(np.s_[::-1]).identity
