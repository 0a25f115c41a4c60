"""Pictures of radiographs, registrations, volumes and geometry.

Each drawing function takes Matplotlib axes as `ax`, and returns the artists that it drew. Only without `ax`
does it use pyplot, to open a new figure.
"""

from dpt.plot._overlay import overlay
from dpt.plot._poses import poses
from dpt.plot._radiographs import radiograph, save_pictures, tone_map
from dpt.plot._scene import scene
from dpt.plot._slices import before_after, grey_window, slices

__all__ = [
    "before_after",
    "grey_window",
    "overlay",
    "poses",
    "radiograph",
    "save_pictures",
    "scene",
    "slices",
    "tone_map",
]
