"""Old names for what is now in geometry_options."""

from dpt.io._common.geometry_options import FLAGS, GeometryOptions, check_options, named

__all__ = ["FLAGS", "Facts", "named", "stated"]

Facts, stated = GeometryOptions, check_options
