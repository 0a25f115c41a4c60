"""The torch projector: its host time, and its cameras, rays, adjoint and FDK."""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from measuring import alternate, parser, print_header
from peers import nanodrr_camera, nanodrr_subject
from workloads import chest, orbit, scan

import dpt
import dpt.torch
from dpt.volumes import GridSpec


def host_steps(device):
    """Return steps of the checked module on a scene so small that the kernels take no time."""
    grid = GridSpec((4, 4, 4), (1, 1, 1))
    projector = dpt.torch.Projector(grid, orbit(grid, 1, 4, 8.0)[0])
    mu, pose, seeds = (
        torch.ones(grid.shape, device=device),
        torch.eye(4, device=device),
        torch.ones(4, 4, device=device),
    )
    free_mu, free_pose = mu.clone().requires_grad_(), pose.clone().requires_grad_()
    return {
        "forward": lambda: projector(mu, pose),
        "with the pose gradient": lambda: torch.autograd.grad(projector(mu, free_pose), free_pose, seeds),
        "with both gradients": lambda: torch.autograd.grad(
            projector(free_mu, free_pose), (free_mu, free_pose), seeds
        ),
    }


def microseconds(step, calls=50, rounds=15):
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        for _ in range(calls):
            step()
        times.append((time.perf_counter() - start) / calls * 1e6)
    return statistics.median(times)


def host_time(device, driver=None):
    print("Host time of the checked module, with an unchanged volume")
    for name, step in host_steps(device).items():
        step()
        line = f"  {name:34}{microseconds(step):9.0f} us"
        if driver is not None:
            driver.counts.clear()
            step()
            line += f"  {driver.counts['launches']} launches, {driver.counts['waits']} waits"
        print(line, flush=True)


def emulated_host_time():
    """The CUDA path's Python, on the tests' emulator with its kernels skipped. No driver's cost is in it."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
    from support import emulator
    from support.torch_card import LentCard

    driver = emulator.install()
    driver.idle = True
    print_header("The torch module on the emulated card", "cpu", "torch")
    with LentCard(driver).installed():
        host_time("cpu", driver)


def report(title, seconds, count=1):
    """Print each time, and how many times faster it is than the first."""
    print(title)
    for name, value in seconds.items():
        print(
            f"  {name:34}{1e3 * value / count:9.2f} ms{next(iter(seconds.values())) / value:8.2f}x",
            flush=True,
        )


def require_close(name, actual, expected, tolerance):
    error = float((actual - expected).norm() / expected.norm())
    if not error < tolerance:
        sys.exit(f"{name} does not agree: the error is {error:.3g}")


def camera_gradient(values, grid, device):
    from nanodrr.drr import render

    views, mu = orbit(grid, 3, 200), torch.from_numpy(values).to(device)
    subject, cameras = nanodrr_subject(values, grid, device), [nanodrr_camera(view, device) for view in views]
    numbers = [
        torch.tensor(row, dtype=torch.float32, device=device) for row in dpt.geometry.pack_views(views)
    ]
    modules = {rule: dpt.torch.Projector(grid, views[0], integration=rule) for rule in ("midpoint", "joseph")}
    with torch.no_grad():
        require_close(
            "nanodrr", render(subject, *cameras[1])[0, 0], modules["midpoint"](mu, views=numbers[1]), 0.02
        )

    def peer():
        for k_inv, rt_inv, *rest in cameras:
            render(subject, k_inv.requires_grad_(), rt_inv.requires_grad_(), *rest).square().sum().backward()

    def own(module):
        return lambda: [module(mu, views=row.requires_grad_()).square().sum().backward() for row in numbers]

    calls = {"nanodrr": peer} | {f"dpt, {rule}": own(module) for rule, module in modules.items()}
    report(
        "Chest, 200x200, 500 samples, forward and camera gradient, per view", alternate(calls, 2), len(views)
    )


def random_rays(title, values, grid, device, rule):
    views, mu = orbit(grid, 8, 256), torch.from_numpy(values).to(device)
    rng, projector = np.random.default_rng(0), dpt.torch.Projector(grid, views[0], integration=rule)
    cameras = torch.tensor(dpt.geometry.pack_views(views), dtype=torch.float32, device=device)

    def draw(chosen):
        """Return the ends of 4,096 rays, to random pixels of the `chosen` views, and where they lie."""
        view, (row, column) = rng.choice(chosen, 4096), rng.integers(256, size=(2, 4096))
        source, origin, across, down = cameras[view].split(3, dim=1)
        rows, columns = (torch.tensor(index, device=device)[:, None] for index in (row, column))
        return source, origin + columns * across + rows * down, (view, row, column)

    def trace(batches):
        return lambda: [dpt.torch.project_rays(mu, grid, *batch[:2], integration=rule) for batch in batches]

    of_one, of_all = [draw([view]) for view in range(8)], [draw(range(8)) for _ in range(8)]
    require_close("project_rays", trace(of_all)()[0], projector(mu, views=cameras)[of_all[0][2]], 1e-3)
    calls = {
        "a 256x256 image": lambda: [projector(mu, views=camera) for camera in cameras],
        "4,096 random rays of one view": trace(of_one),
        "4,096 random rays of eight views": trace(of_all),
    }
    report(f"{title}, {rule}", alternate(calls, 5), 8)

    # A voxel that is read has a gradient. A cache line holds 16 of them.
    mu.requires_grad_()
    for name, depths in zip(
        calls, (projector(mu), trace(of_one[:1])()[0], trace(of_all[:1])()[0]), strict=True
    ):
        lines = torch.autograd.grad(depths.sum(), mu)[0].view(-1, 16).any(1)
        print(f"  {name:34}reads {lines.float().mean():.0%} of the volume's cache lines")


def rays_in_two_volumes(data, device):
    small = dpt.io.load_demo_ct()
    for title, volume in {"Chest": chest(data), "Embedded chest": (small.attenuation(), small.grid)}.items():
        for rule in ("joseph", "midpoint"):
            random_rays(title, *volume, device, rule)


def adjoint_and_fdk(device):
    values, grid, views = scan()
    projector, mu = dpt.torch.Projector(grid, views), torch.from_numpy(values).to(device)
    depths, blank = projector(mu), torch.zeros_like(mu, requires_grad=True)
    calls = {
        "forward, then its backward": lambda: torch.autograd.grad(projector(blank + mu), blank, depths)[0],
        "adjoint": lambda: projector.adjoint(depths),
        "forward": lambda: projector(mu),
    }
    require_close("adjoint", calls["adjoint"](), calls["forward, then its backward"](), 1e-5)
    report("Scan, 256^3 voxels and 90 views", alternate(calls, 2))

    volume = projector.fdk(depths.requires_grad_())
    images = depths.numpy(force=True)
    calls = {
        "dpt.reconstruct": lambda: dpt.reconstruct(images, views, grid, device=device).values,
        "fdk": lambda: projector.fdk(depths),
        "the backward of fdk": lambda: torch.autograd.grad(volume, depths, mu, retain_graph=True),
    }
    require_close("fdk", volume.detach().cpu(), torch.from_numpy(calls["dpt.reconstruct"]()), 1e-4)
    report("The same scan, FDK", alternate(calls, 3))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument(
        "--only", choices=["host", "emulated", "cameras", "rays", "scan"], help="run one part"
    )
    arguments = options.parse_args()
    if arguments.only == "emulated":
        emulated_host_time()
        sys.exit()
    print_header("Learning with the torch projector", arguments.device, "torch", "nanodrr")
    torch.set_num_threads(dpt.get_num_threads())
    parts = {
        "host": lambda: host_time(arguments.device),
        "cameras": lambda: camera_gradient(*chest(arguments.data), arguments.device),
        "rays": lambda: rays_in_two_volumes(arguments.data, arguments.device),
        "scan": lambda: adjoint_and_fdk(arguments.device),
    }
    for part in [arguments.only] if arguments.only else parts:
        parts[part]()
