"""The projector on the reference back end."""

from collections.abc import Callable

import numpy as np
import warp as wp
from numpy.typing import NDArray

from dpt._arguments import Floats
from dpt._reference import projection as reference
from dpt._runtime.host_results import store_result
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT
from dpt.projection._engines import Allocate, Engine


class ReferenceEngine(Engine):
    def _prepare(self, allocate: Allocate) -> None:
        """NumPy needs no scratch."""

    def project(self, mu: wp.array, pose: wp.array, out_depths: wp.array, status: wp.array) -> None:
        self._store(lambda p: reference.depths(mu.numpy(), p), pose, out_depths, status, DEPTH_FAULT)

    def camera_vjp(
        self,
        mu: wp.array,
        pose: wp.array,
        seeds: wp.array,
        out_pose: wp.array | None,
        out_views: wp.array | None,
        accumulate: bool,
        status: wp.array,
    ) -> None:
        def by_pose(problem: reference.Problem) -> Floats:
            sums = _seeded(mu, seeds, problem)[0].reshape(len(problem.poses), -1, 12).sum(axis=1)
            is_local = out_pose is not None and out_pose.size < pose.size
            return reference.local_gradients(problem.poses, sums) if is_local else sums

        def by_views(problem: reference.Problem) -> Floats:
            return _seeded(mu, seeds, problem)[1].reshape(len(self._views), -1, 12).sum(axis=1)

        for formula, out in ((by_pose, out_pose), (by_views, out_views)):
            if out is not None:
                self._store(formula, pose, out, status, POSE_FAULT, accumulate)

    def add_volume_vjp(self, pose: wp.array, seeds: wp.array, out_mu: wp.array, status: wp.array) -> None:
        self._store(
            lambda p: reference.volume_vjp(seeds.numpy(), p), pose, out_mu, status, VOLUME_FAULT, True
        )

    def add_ends_vjp(
        self, mu: wp.array, pose: wp.array, seeds: wp.array, out_rays: wp.array, status: wp.array
    ) -> None:
        self._store(lambda p: _seeded(mu, seeds, p)[1], pose, out_rays, status, POSE_FAULT, True)

    def sensitivities(
        self,
        mu: wp.array,
        pose: wp.array,
        seeds: wp.array,
        out_jacobian: wp.array,
        out_depths: wp.array | None,
        status: wp.array,
    ) -> None:
        def jacobian(problem: reference.Problem) -> Floats:
            by_pose = _seeded(mu, seeds, problem)[0].reshape(len(problem.poses), -1, 12)
            return reference.local_gradients(problem.poses[:, None], by_pose).ravel()

        self._store(jacobian, pose, out_jacobian, status, POSE_FAULT)
        if out_depths is not None:
            self.project(mu, pose, out_depths, status)

    def jvp(
        self,
        mu: wp.array,
        pose: wp.array,
        d_pose: wp.array | None,
        d_views: wp.array | None,
        out_tangents: wp.array,
        status: wp.array,
    ) -> None:
        def change(problem: reference.Problem) -> Floats:
            pairs = zip(reference.partials(mu.numpy(), problem), (d_pose, d_views), strict=True)
            terms = [
                partials.reshape(len(self._views), -1, 12) @ tangents.numpy().reshape(-1, 12, 1)
                for partials, tangents in pairs
                if tangents is not None
            ]
            return np.sum(terms, axis=0)

        self._store(change, pose, out_tangents, status, POSE_FAULT)

    def _store(
        self,
        formula: Callable[[reference.Problem], NDArray],
        pose: wp.array,
        out: wp.array,
        status: wp.array,
        slot: int,
        accumulate: bool = False,
    ) -> None:
        poses = pose.numpy().reshape(-1, 12)
        cameras = self._cameras.numpy().reshape(-1, 6 if self._explicit else 12)
        problem = reference.Problem(
            self._grid, self._views, cameras, poses, self._spec.integration, self._spec.samples_per_ray
        )
        finite = np.isfinite(poses).all() and np.isfinite(cameras).all()
        store_result(
            lambda: formula(problem) if finite else np.full(out.size, np.nan), out, status, accumulate, slot
        )


def _seeded(mu: wp.array, seeds: wp.array, problem: reference.Problem) -> list[Floats]:
    return [partials * seeds.numpy()[:, None] for partials in reference.partials(mu.numpy(), problem)]
