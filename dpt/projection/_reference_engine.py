"""The projector on the reference back end. It takes what the engines of the kernels take."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import warp as wp

from dpt._arguments import Floats
from dpt._reference import projection as reference
from dpt._runtime.buffers import Output
from dpt._runtime.host_results import as_floats, store_result
from dpt.kernels.projection.rays import DEPTH_FAULT, POSE_FAULT, VOLUME_FAULT


class ReferenceEngine:
    def __init__(self, workspace: Any) -> None:
        self._workspace, self._views = workspace, max(len(workspace._views), 1)

    def forward(self, inputs: Sequence[Any], out: Output, **images: wp.array) -> None:
        def lengths(scene: reference.Scene) -> Floats:
            by_label = reference.label_lengths(images["labels"].numpy(), scene).reshape(self._views, -1, 256)
            channels = images["channels"].numpy()
            return by_label[..., np.argsort(channels)[(channels < 0).sum() :]].swapaxes(1, 2)

        self._store(inputs, lambda scene: reference.depths(as_floats(inputs[0]), scene), out, DEPTH_FAULT)
        if images:
            self._store(inputs, lengths, out._replace(values=images["out_lengths"]), DEPTH_FAULT)

    def vjp(self, inputs: Sequence[Any], seeds: wp.array, outs: Sequence[Any]) -> None:
        def by_beams(scene: reference.Scene) -> Floats:
            return (
                _seeded(inputs[0], seeds, scene)[1]
                .reshape(len(scene.cameras), -1, scene.cameras.shape[1])
                .sum(axis=1)
            )

        def by_pose(scene: reference.Scene) -> Floats:
            sums = _seeded(inputs[0], seeds, scene)[0].reshape(len(scene.poses), -1, 12).sum(axis=1)
            return reference.local_gradients(scene.poses, sums) if outs[2].values.size < sums.size else sums

        formulas = lambda scene: reference.volume_vjp(seeds.numpy(), scene), by_beams, by_pose
        for formula, out, slot in zip(formulas, outs, (VOLUME_FAULT, POSE_FAULT, POSE_FAULT), strict=False):
            if out:
                self._store(inputs, formula, out, slot)

    def differentiate(self, inputs: Sequence[Any], status: wp.array, **arrays: Any) -> None:
        def six(scene: reference.Scene) -> Floats:
            by_pose = _seeded(inputs[0], arrays["seeds"], scene)[0].reshape(len(scene.poses), -1, 12)
            return reference.local_gradients(scene.poses[:, None], by_pose)

        def change(scene: reference.Scene) -> Floats:
            pairs = zip(reference.partials(as_floats(inputs[0]), scene), ("d_pose", "d_views"), strict=True)
            terms = [
                partials.reshape(self._views, -1, 12) @ arrays[name].numpy().reshape(-1, 12, 1)
                for partials, name in pairs
                if arrays[name] is not None
            ]
            return np.sum(terms, axis=0)

        if "seeds" not in arrays:
            return self._store(inputs, change, Output(arrays["out_values"], status), POSE_FAULT)
        self._store(inputs, six, Output(arrays["out_six"], status), POSE_FAULT)
        if arrays["out_values"] is not None:
            self.forward(inputs, Output(arrays["out_values"], status))

    @np.errstate(all="ignore")
    def _store(self, inputs: Sequence[Any], formula: Callable[..., Floats], out: Output, slot: int) -> None:
        workspace, (_, beams, pose) = self._workspace, self._workspace._complete(inputs)
        cameras, poses = (
            beams.numpy().reshape(-1, 12 if workspace._views else 6),
            pose.numpy().reshape(-1, 12),
        )
        rule = workspace.spec.integration, workspace.spec.samples_per_ray
        scene = reference.Scene(workspace.grid, workspace._views, cameras, poses, *rule)
        finite = np.isfinite(poses).all() and np.isfinite(cameras).all()
        store_result(formula(scene) if finite else np.full(out.values.size, np.nan), out, slot)


def _seeded(mu: wp.array, seeds: wp.array, scene: reference.Scene) -> list[Floats]:
    return [partials * seeds.numpy()[:, None] for partials in reference.partials(as_floats(mu), scene)]
