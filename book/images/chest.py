"""Draw chest.png from the full chest CT, LIDC-IDRI-0001: python book/images/chest.py ct.nii.gz

The CT is under CC BY 3.0: Armato SG III et al. (2015), Data From LIDC-IDRI, The Cancer Imaging Archive,
doi:10.7937/K9/TCIA.2015.LO9QL9SX.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

import dpt
from dpt.geometry import framing_views

ct = dpt.load_volume(sys.argv[1], units="hu")
# The detector is a little smaller than the scan, whose cut ends would show as bright rims.
detector = {"shape": (480, 520), "spacing_mm": 0.76}
ap = framing_views(ct.grid, (180, 0), mirror=True, **detector)
lateral = framing_views(ct.grid, (90, 0), **detector)
left, right = map(dpt.plot.tone_map, dpt.render(ct, ap + lateral))
picture = np.hstack([left, np.pad(right, ((0, 0), (8, 0)))])
Image.fromarray(picture).save(Path(__file__).with_suffix(".png"), optimize=True)
