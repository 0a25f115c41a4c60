"""Old names for what is now in geometry_options."""

from dpt.io._common.geometry_options import GeometryOptions, check_options, quote_names

Facts = GeometryOptions
stated, named = check_options, quote_names
FLAGS = {
    "angles_deg": "--angles",
    "dark": "--dark",
    "detector_origin_mm": "--detector-origin",
    "flat": "--flat",
    "geometry": "--geometry",
    "in_front_mm": "--in-front",
    "layout": "--layout",
    "pixels": "--pixels",
    "shape": "--detector-size",
    "source_to_detector_mm": "--source-to-detector",
    "source_to_isocentre_mm": "--source-to-isocentre",
    "spacing_mm": "--pixel-size",
}
