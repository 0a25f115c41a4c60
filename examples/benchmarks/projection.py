"""The projector and its derivatives beside RTK and nanodrr. Images are compared before times."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import warp as wp
from measuring import alternate, parser, print_header
from peers import nanodrr_camera, nanodrr_subject, rtk_back_projector, rtk_projector
from workloads import Projector, chest_in_hu, circular_scan, orbit, scan

import dpt
from dpt._runtime.devices import start_warp
from dpt._runtime.threads import run_on_threads


def error(image, exact):
    """The root mean square difference, as a share of the largest depth."""
    return float(np.sqrt(np.mean((np.float64(image) - exact) ** 2)) / exact.max())


def require_agreement(name, image, expected):
    if not error(image, expected) < 0.02:
        sys.exit(f"{name} does not agree with dpt: the error is {error(image, expected):.3g}")


def one_by_one(calls):
    """One call per view, so that no tool gains from sharing voxels between views."""
    return lambda: [call() for call in calls]


def forward_of(projectors):
    return one_by_one([projector.forward for projector in projectors])


def report(seconds, peer, count=1, notes=None):
    for name, value in seconds.items():
        note = (notes or {}).get(name, "")
        print(f"  {name:34}{1e3 * value / count:9.1f} ms{seconds[peer] / value:7.2f}x  {note}", flush=True)


def compare_with_rtk(ct, mu, device):
    grid = ct.grid
    stored = {name: dpt.Volume(ct.values.astype(name), grid, "hu") for name in ("float32", "int16")}
    # An upright detector has a faster path, so a tilted orbit is measured too.
    for side, tilt, count, rounds in ((200, 0, 8, 5), (200, 15, 8, 3), (1024, 0, 3, 2)):
        views = orbit(grid, count, side, tilt_deg=tilt)
        exact = Projector(mu, grid, views, device, "cell_gauss", "exact").image()
        # RTK gets all views in one call, which spreads its set-up.
        calls = {"RTK Joseph (CPU)": rtk_projector(mu, grid, views)}
        images = {name: call() for name, call in calls.items()}
        for rule, numerics in (
            ("joseph", "fast"),
            ("joseph", "exact"),
            ("cell_gauss", "fast"),
            ("cell_gauss", "exact"),
        ):
            projectors = [Projector(mu, grid, [view], device, rule, numerics) for view in views]
            calls[f"{rule}, {numerics}"] = forward_of(projectors)
            images[f"{rule}, {numerics}"] = np.concatenate([projector.image() for projector in projectors])
        for name, volume in stored.items():
            label = f"dpt.render from {name} HU"
            calls[label] = one_by_one([partial(dpt.render, volume, view, device=device) for view in views])
            images[label] = np.array(calls[label]())
            require_agreement(label, images[label], exact)
        require_agreement("RTK", images["RTK Joseph (CPU)"], exact)
        notes = {name: f"error {error(image, exact):.1e}" for name, image in images.items()}
        print(
            f"Chest, {side}x{side}, tilted by {tilt} degrees, per view; errors are against exact cell_gauss"
        )
        report(alternate(calls, rounds), "RTK Joseph (CPU)", count, notes)


def pose_gradient_call(tool, mu, grid, views, device):
    """Return a call that renders each view and differentiates the sum of its squares by the pose."""
    import torch
    from nanodrr.drr import render

    from dpt.torch import Projector as TorchProjector

    if tool == "dpt":
        gradient = wp.zeros(6, dtype=wp.float64, device=device)

        def both(projector):
            projector.forward()
            projector.backward(projector.depths, out_pose=gradient)

        projectors = [Projector(mu, grid, [view], device, "midpoint") for view in views]
        return lambda: [both(projector) for projector in projectors]
    if tool == "dpt.torch":
        tensor, pose = torch.from_numpy(mu).to(device), torch.eye(4, device=device, requires_grad=True)
        modules = [TorchProjector(grid, view, integration="midpoint") for view in views]
        return lambda: [module(tensor, pose).square().sum().backward() for module in modules]
    subject, cameras = nanodrr_subject(mu, grid, device), [nanodrr_camera(view, device) for view in views]
    return lambda: [
        render(subject, k, rt.requires_grad_(), *rest).square().sum().backward() for k, rt, *rest in cameras
    ]


def compare_with_nanodrr(mu, grid, device):
    import torch
    from nanodrr.drr import render

    views = orbit(grid, 3, 200)
    subject = nanodrr_subject(mu, grid, device)
    cameras = [nanodrr_camera(view, device) for view in views]
    calls = {"nanodrr": torch.no_grad()(lambda: torch.cat([render(subject, *camera) for camera in cameras]))}
    image, expected = (
        calls["nanodrr"]()[:, 0].cpu().numpy(),
        Projector(mu, grid, views, device, "midpoint").image(),
    )
    require_agreement("nanodrr", image, expected)
    for numerics in ("fast", "exact"):
        calls[f"midpoint, {numerics}"] = forward_of(
            [Projector(mu, grid, [v], device, "midpoint", numerics) for v in views]
        )
    print("Chest, 200x200, 500 samples, per view")
    report(
        alternate(calls, 3),
        "nanodrr",
        len(views),
        {"nanodrr": f"differs from dpt by {error(image, expected):.1e}"},
    )
    print("The same with the pose gradient")
    calls = {
        tool: pose_gradient_call(tool, mu, grid, views, device) for tool in ("nanodrr", "dpt", "dpt.torch")
    }
    report(alternate(calls, 3), "nanodrr", len(views))


def print_memory_growth(tool, mu, grid):
    """Print how far one warmed-up forward and gradient raise the resident memory, in MiB. Linux only."""

    def resident(field):
        lines = Path("/proc/self/status").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024

    pose_gradient_call(tool, mu, grid, orbit(grid, 1, 4), "cpu")()
    call = pose_gradient_call(tool, mu, grid, orbit(grid, 1, 200), "cpu")
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    call()
    print(f"  {tool:34}{resident('VmHWM') - before:9.1f} MiB")


def measure_memory(data):
    print("Peak working memory of that, beyond the volume, each in a new process", flush=True)
    for tool in ("nanodrr", "dpt", "dpt.torch"):
        subprocess.run(
            [sys.executable, __file__, "--memory-of", tool, *(["--data", data] if data else [])], check=True
        )


def compare_on_scan(device):
    mu, grid, views = scan()
    projector = Projector(mu, grid, views, device, active_pose=False, active_volume=True)
    depths, out = (
        projector.image(),
        wp.array(np.zeros(grid.voxels, np.float32), device=device, copy=device != "cpu"),
    )
    forward = {"RTK Joseph (CPU)": rtk_projector(mu, grid, views), "joseph, fast": projector.forward}
    back = {
        "RTK Joseph (CPU)": rtk_back_projector(depths, grid, views),
        "joseph, fast": lambda: projector.backward(projector.depths, out_mu=out),
    }
    back["joseph, fast"]()
    require_agreement("RTK's projection", forward["RTK Joseph (CPU)"](), depths)
    # RTK's volume ends at the outer voxels' centres, so those voxels differ.
    inner = (slice(1, -1),) * 3
    require_agreement(
        "RTK's back projection", back["RTK Joseph (CPU)"]()[inner], out.numpy().reshape(grid.shape)[inner]
    )
    for title, calls in (("forward", forward), ("volume VJP against back projection", back)):
        print(f"Scan, 90 views: {title}")
        report(alternate(calls, 1), "RTK Joseph (CPU)")


def compare_adjoint(device):
    """Scans of 90 views unless said otherwise. `pitch` is that of the rays at the axis, in voxels."""
    cube, slab = (256, 256, 256), (16, 512, 512)
    cases = {
        "256^3": (cube, {}),
        "16x512^2": (slab, {"count": 180}),
        "2048^2": ((1, 2048, 2048), {"count": 180}),
        "256^3, parallel": (cube, {"parallel": True}),
        "2048^2, parallel": ((1, 2048, 2048), {"count": 180, "parallel": True}),
        "256^3, axis tilted by 1 degree": (cube, {"tilt_deg": 1}),
        "256^3, rays 2/3 of a voxel apart": (cube, {"pitch": 2 / 3}),
        "256^3, 24 views": (cube, {"count": 24}),
    }
    print("The volume VJP against the forward pass")
    for name, (shape, options) in cases.items():
        mu, grid, views = circular_scan(shape, **options)
        projector = Projector(mu, grid, views, device, active_pose=False, active_volume=True)
        depths, out = (
            projector.image(),
            wp.array(np.zeros_like(mu).ravel(), device=device, copy=device != "cpu"),
        )
        calls = {
            "forward": projector.forward,
            "VJP": partial(projector.backward, projector.depths, out_mu=out),
        }
        seconds = alternate(calls, 3)
        products = (
            np.einsum("i,i", x.ravel(), y.ravel(), dtype=float)
            for x, y in ((depths, depths), (mu, out.numpy()))
        )
        np.testing.assert_allclose(*products, rtol=1e-6)
        forward, back = seconds.values()
        print(f"  {name:34}{1e3 * forward:7.0f} ms{1e3 * back:7.0f} ms{back / forward:7.2f}", flush=True)


def measure_labels(ct, data, device):
    if data is None:
        return print("Label images need --data.")
    labels, views = dpt.load_volume(data / "ct/chest/labels.nii.gz"), orbit(ct.grid, 8, 200)
    largest = (1 + np.argsort(-np.bincount(labels.values.ravel())[1:])[:12]).tolist()
    choices = {
        "the radiograph": {},
        "with the 12 largest labels": {"labels": labels, "label_ids": largest},
        f"with all {labels.values.max()}": {"labels": labels},
    }
    calls = {
        name: one_by_one([partial(dpt.render, ct, view, device=device, **options) for view in views])
        for name, options in choices.items()
    }
    print("Chest, 200x200, dpt.render with label images, per view")
    report(alternate(calls, 9), "the radiograph", len(views))


def measure_scaling(mu, grid, device):
    def on_threads(count, call):
        dpt.set_num_threads(count)
        try:
            return call()
        finally:
            dpt.set_num_threads(None)

    for side, count in ((200, 8), (1024, 1)) if device == "cpu" else ():
        projector = Projector(mu, grid, orbit(grid, count, side), device)
        same = on_threads(1, projector.image).tobytes() == on_threads(2, projector.image).tobytes()
        print(
            f"Threads: chest, {side}x{side}, joseph, fast; the bits are {'the same' if same else 'DIFFERENT'}"
        )
        calls = {
            "1 thread": partial(on_threads, 1, projector.forward),
            "2 threads": partial(on_threads, 2, projector.forward),
        }
        # What the machine allows: two whole jobs that share nothing, on a thread each.
        twins = [projector, Projector(mu.copy(), grid, orbit(grid, count, side), device)]
        calls["a job on each of 2 threads"] = lambda twins=twins: on_threads(
            1, lambda: run_on_threads(lambda i: twins[i].forward(), 2)
        )
        seconds = alternate(calls, 15)
        seconds["a job on each of 2 threads"] /= 2
        report(seconds, "1 thread", count)
    print("Ten times the rays: chest, joseph, fast; time for a million rays")
    sizes = {
        "4 views of 200x200": (4, 200),
        "40 views of 200x200": (40, 200),
        "1 view of 1024x1024": (1, 1024),
        "1 view of 3238x3238": (1, 3238),
    }
    seconds = alternate(
        {name: Projector(mu, grid, orbit(grid, *size), device).forward for name, size in sizes.items()}, 2
    )
    report(
        {name: seconds[name] * 1e6 / (n * side**2) for name, (n, side) in sizes.items()}, "4 views of 200x200"
    )


def main():
    options = parser(__doc__)
    options.add_argument(
        "--only", nargs="+", choices=["rtk", "nanodrr", "memory", "scan", "adjoint", "labels", "scaling"]
    )
    options.add_argument(
        "--memory-of", choices=["nanodrr", "dpt", "dpt.torch"], help="measure one tool's memory"
    )
    arguments = options.parse_args()
    device, ct = arguments.device, chest_in_hu(arguments.data)
    mu, grid = ct.attenuation(), ct.grid
    if arguments.memory_of:
        start_warp()
        return print_memory_growth(arguments.memory_of, mu, grid)
    print_header("Projection", device, "itk-rtk", "nanodrr", "torch")
    parts = {
        "rtk": lambda: compare_with_rtk(ct, mu, device),
        "nanodrr": lambda: compare_with_nanodrr(mu, grid, device),
        "memory": lambda: sys.platform == "linux" and device == "cpu" and measure_memory(arguments.data),
        "scan": lambda: compare_on_scan(device),
        "adjoint": lambda: compare_adjoint(device),
        "labels": lambda: measure_labels(ct, arguments.data, device),
        "scaling": lambda: measure_scaling(mu, grid, device),
    }
    for name in arguments.only or parts:
        parts[name]()


if __name__ == "__main__":
    main()
