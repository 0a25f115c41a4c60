"""Cylindrical detectors: images beside RTK's, and the accuracy and the cost of FDK's rebinning."""

import tempfile
from pathlib import Path

import numpy as np
from measuring import alternate, parser, print_header
from peers import load_rtk, rtk_projections, rtk_volume

import dpt
from dpt.geometry import circular_views
from dpt.volumes import GridSpec

SOURCE_MM, DETECTOR_MM = 570.0, 1040.0
RADII = {
    "the source": DETECTOR_MM,
    "the isocentre": DETECTOR_MM - SOURCE_MM,
    "a line beyond the source": 2000.0,
}
SCANNER = {"source_to_isocentre_mm": SOURCE_MM, "source_to_detector_mm": DETECTOR_MM}


def centred_grid(shape, spacing_mm):
    return GridSpec(shape, spacing_mm, -np.multiply(spacing_mm, np.subtract(shape[::-1], 1)) / 2)


def padded_chest():
    """RTK's volume ends at the outer voxels' centres and dpt's at their faces, so those are made air."""
    ct = dpt.io.load_demo_ct()
    mu = np.pad(0.02 * np.maximum(1 + ct.values / 1000, 0), 1).astype(np.float32)
    return dpt.Volume(mu, centred_grid(mu.shape, ct.grid.spacing_mm), "per_mm")


def write_rtk_scan(path, radius_mm):
    """Have RTK write views with offsets of the source and the detector, and both tilts."""
    _, rtk = load_rtk()
    scan = rtk.ThreeDCircularProjectionGeometry.New()
    scan.SetRadiusCylindricalDetector(radius_mm)
    for gantry, out_of_plane, in_plane in ((0, 0, 0), (37, 12, -21), (200, -65, 100)):
        scan.AddProjection(SOURCE_MM, DETECTOR_MM, gantry, 45.0, -16.0, out_of_plane, in_plane, 14.0, -7.0)
    writer = rtk.ThreeDCircularProjectionGeometryXMLFileWriter.New()
    writer.SetFilename(str(path))
    writer.SetObject(scan)
    writer.WriteFile()


def compare_images(name, volume, views, path, device):
    """Render `views` with dpt, and the file with RTK."""
    itk, rtk = load_rtk()
    reader = rtk.ThreeDCircularProjectionGeometryXMLFileReader.New()
    reader.SetFilename(str(path))
    reader.GenerateOutputInformation()
    stage = rtk.JosephForwardProjectionImageFilter[itk.Image[itk.F, 3], itk.Image[itk.F, 3]].New()
    stage.SetInput(0, rtk_projections(views))
    stage.SetInput(1, rtk_volume(volume.values, volume.grid))
    stage.SetGeometry(reader.GetOutputObject())
    stage.Update()
    theirs = itk.array_from_image(stage.GetOutput())
    errors = (dpt.render(volume, views, device=device) - theirs) / theirs.max()
    print(f"{name}: largest difference {np.abs(errors).max():.1e}, RMS {np.sqrt(np.mean(errors**2)):.1e}")
    assert np.abs(errors).max() < 0.005


def compare_with_rtk(device):
    volume, detector = padded_chest(), {"shape": (96, 200), "spacing_mm": (3.6, 4.4)}
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "geometry.xml"
        for centre, radius in RADII.items():
            write_rtk_scan(path, radius)
            views = dpt.io.load_views(path, detector_origin_mm=(-99.5 * 3.6, -47.5 * 4.4), **detector)
            compare_images(f"RTK's XML, centred on {centre}", volume, views, path, device)
            placed = {"offset_mm": (30, 10), "isocentre_mm": (20, -15, 5), "detector_radius_mm": radius}
            views = circular_views([0, 50, 215], **placed, **detector, **SCANNER)
            dpt.io.save_views(views, path)
            compare_images(f"dpt's XML, centred on {centre}", volume, views, path, device)


def ball_depths(views, centre, radius_mm):
    images = []
    for view in views:
        starts, rays = view.rays(*np.indices(view.shape, sparse=True))
        misses = np.sum(np.cross(starts - centre, rays) ** 2, axis=-1) / np.sum(rays**2, axis=-1)
        images.append(np.float32(2 * np.sqrt(np.maximum(radius_mm**2 - misses, 0))))
    return np.array(images)


def measure_fdk(device):
    """A ball of 1/mm and 30 mm in radius, 150 mm from the axis, in a fan of about 50 degrees."""
    grid, centre = centred_grid((40, 256, 256), (1.8, 1.8, 1.8)), np.array([120.0, -90.0, 0.0])
    places = np.moveaxis(np.indices(grid.shape)[::-1], 0, -1) * grid.spacing_mm + grid.origin_mm
    inside = np.linalg.norm(places - centre, axis=-1) < 25
    scans = {
        "flat": (360, 360, 0, None),
        "full": (360, 360, 0, DETECTOR_MM),
        "short": (232, 360, 0, DETECTOR_MM),
        "offset": (360, 220, 175, DETECTOR_MM),
        "full, centred on the isocentre": (360, 360, 0, DETECTOR_MM - SOURCE_MM),
    }
    calls = {}
    for name, (degrees, columns, offset_mm, radius) in scans.items():
        detector = {"shape": (64, columns), "spacing_mm": (2.5, 2.5), "offset_mm": (offset_mm, 0)}
        views = circular_views(np.arange(degrees), detector_radius_mm=radius, **detector, **SCANNER)
        scan = (ball_depths(views, centre, 30), views, grid)
        calls[name] = lambda scan=scan: dpt.reconstruct(*scan, device=device)
        errors = calls[name]().values[inside] - 1
        print(f"FDK, {name}: mean error {errors.mean():+.2%}, largest {np.abs(errors).max():.2%}")
    flat, curved = alternate({name: calls[name] for name in ("flat", "full")}, rounds=3).values()
    print(f"FDK: flat {flat:.2f} s, cylindrical {curved:.2f} s, {curved / flat:.2f} times as long")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", choices=["rtk", "fdk"])
    arguments = options.parse_args()
    print_header("Cylindrical detectors", arguments.device, "itk-rtk")
    if arguments.only != "fdk":
        compare_with_rtk(arguments.device)
    if arguments.only != "rtk":
        measure_fdk(arguments.device)
