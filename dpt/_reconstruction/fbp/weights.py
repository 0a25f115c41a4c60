"""The weight of each ray before the filter, for circles and for helices."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reconstruction.fbp.coverage import FieldOfView, bound_rows
from dpt._reconstruction.fbp.redundancy import Redundancy, find_wanted_fan
from dpt._reconstruction.fbp.travel import Helix, Stacks, Travel
from dpt.geometry._trajectory import Trajectory
from dpt.geometry._vectors import dots
from dpt.volumes import GridSpec

# The nodes across the fan, where each view has shares of its own.
_SHARE_NODES = 257


class RayWeights:
    """What `weighting_kernel` takes, and the field of view that it serves.

    Args:
        views: Flat, with their columns counted along the orbit.
        measured: The views before they were rebinned, whose rows bound a helix's window.
        circles: The views of each circle, or None for a helix.
        grid: Lines that miss it need not be measured.
        radius_mm: The most that the field of view may reach from the axis.

    Attributes:
        components: (V, 3, 3), from (1, column, row) to the ray's parts sideways, inward and along the axis.
        flows: Empty, or (V, 3, 3) if the depths are differentiated: how (1, column, row) changes from the
            view before to the view after, for a ray that keeps its direction.
        scales: Each view's constant factor.
        shares: (V or 1, nodes), the rays' redundancy weights, evenly over slopes from `-reach` to `reach`.
            A slope is a fan angle's tangent, or a parallel ray's offset in mm.
        fan: The widest fan coordinate of the field of view.
        travel: The weights of each voxel, if the source travels along the axis.
    """

    scales: Floats
    shares: Floats = np.ones((1, 1))

    def __init__(
        self,
        views: Trajectory,
        measured: Trajectory,
        circles: list[NDArray] | None,
        grid: GridSpec,
        radius_mm: float,
    ) -> None:
        self._views, widest = views, np.abs(views.fan_edges()).max()
        self.reach = widest if views.parallel else np.tan(widest)
        self.flows: Floats = np.zeros((0, 3, 3))
        self.travel: Travel | None = None
        if circles is None:
            self.travel = helix = Helix(views, measured, grid)
            bounds = self._weigh_helix(helix)
        else:
            bounds = self._weigh_circles(circles, grid)
        self.field = FieldOfView(views.axis, np.array(bounds), grid, radius_mm)
        if self.shares.size == 1:
            self.scales = self.scales * self.shares.item()

    def _weigh_circles(self, circles: list[NDArray], grid: GridSpec) -> list[Floats]:
        views, count, self.fan = self._views, len(self._views), 0.0
        self.components, self.scales, tables, bounds = np.zeros((count, 3, 3)), np.zeros(count), [], []
        for chosen in circles:
            own = views
            if len(circles) > 1:
                # Each stack turns about an axis of its own.
                centre = replace(views[chosen], pinned_axis=None).axis.centre
                own = replace(views[chosen], pinned_axis=replace(views.axis, centre=centre))
            redundancy = Redundancy(own, grid)
            self.components[chosen], self.scales[chosen] = _resolve_rays(own, redundancy.widths)
            tables.append(self._tabulate(redundancy, is_shared=len(circles) == 1))
            bounds.append(np.vstack([_bound_fan(own, redundancy.reach), bound_rows(own, views.axis.centre)]))
            self.fan = max(self.fan, redundancy.reach)
        self.shares = tables[0]
        if len(circles) > 1:
            self.travel = Stacks(views, circles, find_wanted_fan(views, grid, self.fan))
            if any(table.size > 1 or table != tables[0] for table in tables):
                self.shares = np.zeros((count, _SHARE_NODES))
                for chosen, table in zip(circles, tables, strict=True):
                    self.shares[chosen] = table
        return bounds

    def _weigh_helix(self, helix: Helix) -> list[Floats]:
        views, turns, self.fan = self._views, _spread(helix.angles), helix.reach
        self.components, self.scales = _resolve_rays(views, np.abs(turns) / 2)
        if helix.is_offset:
            self.shares = self._tabulate(Redundancy(views), is_shared=True)
        if helix.differentiates:
            # A ray that keeps its direction turns backwards in the frame of the view.
            turning = turns[:, None, None] * np.array([[0, -1, 0], [1, 0, 0], [0, 0, 0]])
            changes = turning @ self.components - _spread(self.components)
            self.flows = np.linalg.solve(self.components, changes)
            self.scales = np.sign(-turns * self.components[:, 0, 1]) / (4 * np.pi)
        return [np.vstack([_bound_fan(views, helix.reach), helix.bound_ends()])]

    def _tabulate(self, redundancy: Redundancy, *, is_shared: bool) -> Floats:
        nodes = 4 * self._views.columns + 1 if is_shared and redundancy.is_even else _SHARE_NODES
        slopes = np.linspace(-self.reach, self.reach, nodes)
        return redundancy.shares(slopes if self._views.parallel else np.arctan(slopes))

    def find_open_sides(self) -> NDArray[np.bool_]:
        """Return (2, V): whether the first and the last column have weight, as no rays reach past them."""
        edges, (views, nodes) = self._views.fan_edges(0), self.shares.shape
        places = (edges if self._views.parallel else np.tan(edges)) / self.reach
        shares = self.shares[np.arange(views), np.rint((places + 1) / 2 * (nodes - 1)).astype(int)]
        return shares > 0.1

    def add_columns(self, before: int) -> None:
        """Count the columns from so many before the first."""
        shift = np.array([[1, 0, 0], [-before, 1, 0], [0, 0, 1]])
        self.components, self.flows = self.components @ shift, np.linalg.inv(shift) @ self.flows @ shift


def _resolve_rays(views: Trajectory, widths: Floats) -> tuple[Floats, Floats]:
    """Return the `components`, and the ramp filter's `scales` for views that stand for these angles."""
    anchors = views.axis.centre if views.parallel else views.beams
    frames = np.stack(np.broadcast_arrays(views.sideways, views.inward, views.axis.direction), 1)
    components = frames @ np.stack([views.origins - anchors, views.column_steps, views.row_steps], -1)
    if views.parallel:
        # The cosine of the tilt is the Jacobian of laminography.
        return components, widths * dots(views.beams, views.inward) / np.abs(components[:, 0, 1])
    return components, widths * views.radii


def _bound_fan(views: Trajectory, fan: float) -> Floats:
    return np.array([1, 0, fan if views.parallel else np.median(views.radii) * np.sin(fan)])


def _spread(values: Floats) -> Floats:
    """Return the change from the view before to the view after. Each end is its own missing neighbour."""
    padded = np.concatenate([values[:1], values, values[-1:]])
    return padded[2:] - padded[:-2]
