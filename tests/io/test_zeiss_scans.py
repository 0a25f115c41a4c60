"""Zeiss Xradia's .txrm."""

import numpy as np
import olefile
import pytest
from support.scan_files import ANGLES, CONE, DEPTHS, write_txrm

from dpt.contracts import ContractError
from dpt.geometry import ParallelGeometry, circular_views
from dpt.io import load_scan

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

COUNTS = 50000 * np.exp(-DEPTHS)
POINT = (0.3, -0.2, 0.1)
NOMINAL = np.array(
    [view.project(POINT) for view in circular_views(-ANGLES, shape=(5, 8), spacing_mm=(0.5, 0.5), **CONE)]
)


def load(tmp_path, records=None, **arguments):
    return load_scan(write_txrm(tmp_path / "scan.txrm", COUNTS, records), **arguments)


def test_the_sample_turns_and_the_bottom_row_comes_first(tmp_path):
    scan = load(tmp_path)
    assert scan.notices == ()
    np.testing.assert_allclose(scan.depths, DEPTHS, atol=1e-4)
    np.testing.assert_allclose([view.project(POINT) for view in scan.views], (4, 0) + (-1, 1) * NOMINAL)


def test_shifts_move_the_detector_as_other_readers_move_the_image(tmp_path):
    across, up = np.arange(12) / 4, -np.arange(12) / 8
    scan = load(
        tmp_path, {"Alignment/X-Shifts": across, "Alignment/Y-Shifts": up, "ReconSettings/CenterShift": 1.5}
    )
    aligned = [view.project(POINT) for view in scan.views] + np.transpose([up, across + 1.5])
    np.testing.assert_allclose(aligned, (4, 0) + (-1, 1) * NOMINAL)
    assert "CenterShift of 1.50" in scan.notices[0]


def test_several_references_are_interpolated_and_one_may_be_given_apart(tmp_path):
    references = {f"MultiReferenceData/Image{n}": np.full((5, 8), level) for n, level in ((1, 4e4), (2, 6e4))}
    scan = load(tmp_path, {"ReferenceData/Image": None, "MultiReferenceData/DataType": 10, **references})
    beams = 4e4 + 2e4 * (np.arange(12) + 0.5) / 12
    np.testing.assert_allclose(scan.depths, DEPTHS + np.log(beams / 5e4)[:, None, None], atol=1e-4)
    apart = write_txrm(tmp_path / "air.xrm", np.full((1, 5, 8), 25000))
    np.testing.assert_allclose(load(tmp_path, flat=apart).depths, DEPTHS - np.log(2), atol=1e-4)


def test_the_reference_is_scaled_to_each_exposure(tmp_path):
    times = np.linspace(1, 1.5, 12)
    scan = load(tmp_path, {"ImageInfo/ExpTimes": times, "ReferenceData/ExpTime": 2.0})
    np.testing.assert_allclose(scan.depths, DEPTHS + np.log(times / 2)[:, None, None], atol=1e-4)


def test_images_after_the_hundredth_are_in_the_next_storage(tmp_path):
    counts = np.resize(COUNTS, (103, 5, 8))
    np.testing.assert_array_equal(load_scan(write_txrm(tmp_path / "a.txrm", counts)).counts, np.rint(counts))


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ({"ImageInfo/NoOfImages": 20}, "stopped after 12 of its 20"),
        ({"ImageInfo/OriginalDataRefCorrected": 1}, "not applied again"),
        ({"ReferenceData/Image": None, "ImageInfo/ReferenceFile": b"D:\\air.xrm\0\7"}, "D:\\air.xrm; give"),
        ({"ReconSettings/BeamHardening": 0.05}, "BeamHardening 0.05"),
    ],
)
def test_what_is_not_applied_is_named(tmp_path, records, words):
    assert words in load(tmp_path, records).notices[0]


@pytest.mark.parametrize(
    ("records", "words"),
    [
        ({"ImageData1/Image7": None}, "ImageData1/Image7 is missing"),
        ({"ImageData1/Image7": bytes(60)}, "Image7 has 60 bytes"),
        ({"ImageInfo/DtoRADistance": 300.0 + np.arange(12)}, "varies"),
        ({"ImageInfo/MosiacMode": 1}, "mosaic"),
        ({"ImageInfo/Angles": np.zeros(12)}, "does not turn"),
        ({"ImageInfo/DataType": 12}, "DataType is 12"),
        ({"Alignment/X-Shifts": np.zeros(5)}, "5 values of Alignment/X-Shifts"),
    ],
)
def test_a_file_that_does_not_add_up_is_refused(tmp_path, records, words):
    with pytest.raises(ContractError, match=rf"scan\.txrm: .*{words}"):
        load(tmp_path, records)


def test_the_real_chip_is_a_parallel_scan_with_the_images_that_olefile_reads(data):
    path = data / "scans" / "txrm_test_chip_tomo.txrm"
    scan = load_scan(path, flat=400)
    with olefile.OleFileIO(str(path)) as file:
        images = [np.frombuffer(file.openstream(f"ImageData1/Image{n}").read(), "<u2") for n in range(1, 8)]
    np.testing.assert_array_equal(scan.counts, np.reshape(images, (7, 256, 256)))
    assert isinstance(scan.views[0], ParallelGeometry)
    assert scan.views[0].spacing_mm == pytest.approx((1.5579e-4, 1.5579e-4), rel=1e-4)
