"""Views, DICOM files and damaged copies for the geometry and file tests."""

import numpy as np
from hypothesis import strategies as st
from pydicom import Dataset
from pydicom.uid import XRayAngiographicImageStorage
from scipy.spatial.transform import Rotation

from dpt.geometry import CylindricalGeometry, DetectorGeometry, ParallelGeometry

seeds = st.integers(0, 2**32 - 1)


def random_view(seed, *, parallel=False, skew=False, shape=(5, 8)):
    """A tilted, off-centre view of the origin with unequal pitches, mirrored half of the time."""
    rng = np.random.default_rng(seed)
    u, v, beam = Rotation.random(rng=rng).as_matrix().T
    v = v * rng.choice([-1, 1]) + skew * 0.2 * u
    v /= np.linalg.norm(v)
    origin, pitch = rng.uniform(100, 400) * beam + rng.uniform(-30, 30, 3), rng.uniform(0.2, 2, 2)
    if parallel:
        return ParallelGeometry(beam, origin, u, v, pitch, shape)
    return DetectorGeometry(rng.uniform(-40, 40, 3) - 700 * beam, origin, u, v, pitch, shape)


def random_cylinder(seed, *, shape=(5, 8)):
    """`random_view` curved by up to half a radian, with its source off the axis or even outside."""
    flat, rng = random_view(seed, shape=shape), np.random.default_rng([seed, 1])
    radius = rng.choice([250, 900, 2000])
    pitch = (rng.uniform(0.1, 0.5) * radius / shape[1], flat.spacing_mm[1])
    return CylindricalGeometry(flat.source_mm, flat.origin_mm, flat.u, flat.v, pitch, shape, radius)


def assert_same_rays(found, expected, tolerance_mm=1e-7):
    assert len(found) == len(expected)
    for one, other in zip(found, expected, strict=True):
        assert type(one) is type(other) and one.shape == other.shape
        pixels = np.indices((2, 2)) * np.reshape(one.shape, (2, 1, 1))
        gaps = one.pixel_centre(*pixels) - other.pixel_centre(*pixels)
        if one.parallel:
            gaps = [*np.cross(gaps, one.direction).ravel(), *np.cross(one.direction, other.direction)]
        else:
            gaps = [*gaps.ravel(), *np.subtract(one.source_mm, other.source_mm)]
        assert np.abs(gaps).max() <= tolerance_mm


def as_text(table, separator=" "):
    return "".join(separator.join(map(repr, row)) + "\n" for row in np.asarray(table).tolist())


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_radiograph(path, values, photometric="MONOCHROME2", bits=12, **tags):
    dataset = Dataset()
    dataset.SOPClassUID, dataset.Modality = XRayAngiographicImageStorage, "XA"
    dataset.set_pixel_data(np.asarray(values, np.uint16), photometric, bits)
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


NIKON = """[XTekCT]
Name=ball
InputFolderName=
SrcToObject=80.5
SrcToDetector=400.25
DetectorPixelsX=8
DetectorPixelsY=5
DetectorPixelSizeX=0.2
DetectorPixelSizeY=0.25
DetectorOffsetX=0
WhiteLevel=60000.0
Projections=12
InitialAngle=0
AngularStep=30.0
Units=mm
[Xrays]
XraykV=160
"""

CALIBRATION = """image size
8,5

camera matrix
2000.5,0,3.25
0,1999.5,2.75
0,0,1

rotation
0.8,0,-0.6
0,1,0
0.6,0,0.8

translation
-16.5
-7.25
900.125
"""

RTK = """<?xml version="1.0"?>
<!DOCTYPE RTKGEOMETRY>
<RTKThreeDCircularGeometry version="3">
  <SourceToIsocenterDistance>1000</SourceToIsocenterDistance>
  <SourceToDetectorDistance>1500</SourceToDetectorDistance>
  <Projection>
    <GantryAngle>90</GantryAngle>
    <ProjectionOffsetX>-10.5</ProjectionOffsetX>
    <Matrix>
      10.5 0 1500 -10500
      0 -1500 0 0
      1 0 0 -1000
    </Matrix>
  </Projection>
</RTKThreeDCircularGeometry>
"""
