"""Paganin's phase retrieval: its error on a rod, and its agreement and speed beside nabu's."""

import sys
from pathlib import Path

import numpy as np
from measuring import alternate, parser, print_header
from nabu.preproc.phase import PaganinPhaseRetrieval

import dpt
from dpt.corrections import retrieve_phase
from dpt.geometry import circular_views

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from support.fresnel import DELTA_OVER_BETA, ENERGY_KEV, MU_PER_MM, image_rod, propagate

BEAM = {"delta_over_beta": DELTA_OVER_BETA, "energy_kev": ENERGY_KEV}


def measure_rod(magnification):
    """A rod of 0.6 mm, on pixels of 3 micrometres at the sample."""
    pitch, distance = 0.003 * magnification, 80.0 * magnification
    cone = {"source_to_isocentre_mm": distance / 4, "source_to_detector_mm": 1.25 * distance}
    beam = cone if magnification == 5 else {"parallel": True}
    views = circular_views(np.arange(360), shape=(1, 384), spacing_mm=(pitch, pitch), **beam)
    depths = np.tile(image_rod(0.3, 384, pitch, distance, magnification), (360, 1, 1))
    scan = retrieve_phase(depths, views, distance_mm=distance, **BEAM)
    values = dpt.reconstruct(scan.depths, scan.views, device="cpu").values[0]
    inside = 0.003 * np.hypot(*(np.indices(values.shape) - (len(values) - 1) / 2)) < 0.27
    print(f"Rod at a magnification of {magnification}: {values[inside].mean() / MU_PER_MM - 1:+.2%}")


def compare(count, rows, columns, pitch_mm, distance_mm):
    """Balls that the detector cuts off, with noise. Both sides go from depths to depths."""
    random, thickness = np.random.default_rng(rows), np.zeros((rows, columns))
    down, across = np.ogrid[:rows, :columns]
    for row, column, radius in random.random((6, 3)) * (rows, columns, rows / 3):
        thickness += (
            2 * pitch_mm * np.sqrt(np.maximum(radius**2 - (down - row) ** 2 - (across - column) ** 2, 0))
        )
    bright = np.tile(propagate(thickness, pitch_mm, distance_mm), (count, 1, 1))
    depths = -np.log(np.maximum(random.poisson(5000 * bright), 1) / 5000).astype(np.float32)
    views = circular_views(np.arange(count), shape=(rows, columns), spacing_mm=(pitch_mm,) * 2, parallel=True)
    peer = PaganinPhaseRetrieval(
        (rows, columns),
        distance_mm / 1e3,
        ENERGY_KEV,
        DELTA_OVER_BETA,
        pitch_mm / 1e3,
        fft_num_threads=dpt.get_num_threads(),
    )
    calls = {
        "dpt": lambda: retrieve_phase(depths, views, distance_mm=distance_mm, **BEAM).depths[:],
        "nabu": lambda: np.array([-np.log(peer.apply_filter(np.exp(-image))) for image in depths]),
    }
    difference, seconds = np.abs(calls["dpt"]() - calls["nabu"]()).max(), alternate(calls, rounds=3)
    length = retrieve_phase(depths, views, distance_mm=distance_mm, **BEAM).findings[0].size
    print(
        f"| {count} of {rows}x{columns} | {length:.1f} | {difference:.1e} | {seconds['dpt']:.3f} | "
        f"{seconds['nabu']:.3f} | {seconds['nabu'] / seconds['dpt']:.1f} |"
    )


if __name__ == "__main__":
    parser(__doc__).parse_args()
    print_header("Phase retrieval", "cpu", "nabu")
    for magnification in (1, 5):
        measure_rod(magnification)
    print("| Images | Filter's length, pixels | Largest difference | dpt, s | nabu, s | Ratio |")
    for case in ((32, 256, 320, 0.005, 50), (6, 1024, 1280, 0.0016, 30), (3, 2048, 2048, 0.00065, 40)):
        compare(*case)
