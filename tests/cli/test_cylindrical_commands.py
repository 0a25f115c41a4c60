"""The commands, on a scan with a cylindrical detector."""

import numpy as np
from support.command_line import succeed
from support.scans import MU, ball_depths, distances_from

import dpt
from dpt.geometry import circular_views

CENTRE = (18, -9, 0)
FLAGS = (
    "--pixels depth --scan-angles 0 4 --pixel-size 2 --source-to-isocentre 100 --source-to-detector 180 "
    "--detector-radius 80"
)


def test_a_scan_is_described_and_reconstructed_from_its_radius(tmp_path, capsys):
    distances = {"source_to_isocentre_mm": 100, "source_to_detector_mm": 180, "detector_radius_mm": 80}
    views = circular_views(
        4 * np.arange(90), shape=(6, 72), spacing_mm=(2, 2), offset_mm=(-6, 0), **distances
    )
    scan = tmp_path / "scan.npy"
    np.save(scan, ball_depths(views, CENTRE, 11))
    assert "a cylindrical detector of radius 80 mm" in succeed(capsys, "info", scan, *FLAGS.split())[0]
    succeed(capsys, "reconstruct", scan, "-o", tmp_path / "ball.nrrd", "--find-axis", *FLAGS.split())
    volume = dpt.load_volume(tmp_path / "ball.nrrd")
    np.testing.assert_allclose(volume.values[distances_from(volume.grid, CENTRE) < 7], MU, rtol=0.02)
