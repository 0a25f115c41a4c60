"""The projector on the reference back end."""

from collections.abc import Callable
from typing import cast

import numpy as np
import warp as wp

from dpt._arguments import Floats
from dpt._reference import projection as reference
from dpt._runtime.host_results import as_floats, store_result
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT
from dpt.projection._engines import Allocate, Call, Engine, LabelImages, RayDerivatives

Formula = Callable[[reference.Scene], Floats]


class ReferenceEngine(Engine):
    def _prepare(self, allocate: Allocate) -> None:
        """NumPy needs no scratch."""

    def project(self, call: Call, out_depths: wp.array, images: LabelImages | None = None) -> None:
        self._store(call, lambda scene: reference.depths(_mu(call), scene), out_depths, DEPTH_FAULT)
        if images is None:
            return

        def lengths(scene: reference.Scene) -> Floats:
            by_label = reference.label_lengths(images.labels.numpy(), scene).reshape(
                len(self._views), -1, 256
            )
            channels = images.channels.numpy()
            return by_label[..., np.argsort(channels)[(channels < 0).sum() :]].swapaxes(1, 2)

        self._store(call, lengths, images.out_lengths, DEPTH_FAULT)

    def camera_vjp(
        self, call: Call, seeds: wp.array, out_pose: wp.array | None, out_views: wp.array | None, add: bool
    ) -> None:
        def by_pose(scene: reference.Scene) -> Floats:
            sums = _seeded(call, seeds, scene)[0].reshape(len(scene.poses), -1, 12).sum(axis=1)
            is_local = out_pose is not None and out_pose.size < call.pose.size
            return reference.local_gradients(scene.poses, sums) if is_local else sums

        def by_views(scene: reference.Scene) -> Floats:
            return _seeded(call, seeds, scene)[1].reshape(len(self._views), -1, 12).sum(axis=1)

        for formula, out in ((by_pose, out_pose), (by_views, out_views)):
            if out is not None:
                self._store(call, formula, out, POSE_FAULT, add)

    def add_volume_vjp(self, call: Call, seeds: wp.array, out_mu: wp.array) -> None:
        self._store(
            call, lambda scene: reference.volume_vjp(seeds.numpy(), scene), out_mu, VOLUME_FAULT, True
        )

    def differentiate(self, call: Call, arrays: RayDerivatives) -> None:
        def six(scene: reference.Scene) -> Floats:
            by_pose, by_ends = _seeded(call, cast("wp.array", arrays.seeds), scene)
            by_pose = by_pose.reshape(len(scene.poses), -1, 12)
            return by_ends if self._explicit else reference.local_gradients(scene.poses[:, None], by_pose)

        def change(scene: reference.Scene) -> Floats:
            pairs = zip(reference.partials(_mu(call), scene), (arrays.d_pose, arrays.d_views), strict=True)
            terms = [
                partials.reshape(len(self._views), -1, 12) @ tangents.numpy().reshape(-1, 12, 1)
                for partials, tangents in pairs
                if tangents is not None
            ]
            return np.sum(terms, axis=0)

        if arrays.out_six is not None:
            self._store(call, six, arrays.out_six, POSE_FAULT, self._explicit)
        if arrays.out_values is not None and arrays.seeds is None:
            self._store(call, change, arrays.out_values, POSE_FAULT)
        elif arrays.out_values is not None:
            self.project(call, arrays.out_values)

    def _store(self, call: Call, formula: Formula, out: wp.array, slot: int, add: bool = False) -> None:
        poses, spec = call.pose.numpy().reshape(-1, 12), self._spec
        cameras = self._cameras.numpy().reshape(-1, 6 if self._explicit else 12)
        scene = reference.Scene(
            self._grid, self._views, cameras, poses, spec.integration, spec.samples_per_ray
        )
        finite = np.isfinite(poses).all() and np.isfinite(cameras).all()
        store_result(
            lambda: formula(scene) if finite else np.full(out.size, np.nan), out, call.status, add, slot
        )


def _mu(call: Call) -> Floats:
    return as_floats(cast("wp.array", call.mu))


def _seeded(call: Call, seeds: wp.array, scene: reference.Scene) -> list[Floats]:
    return [partials * seeds.numpy()[:, None] for partials in reference.partials(_mu(call), scene)]
