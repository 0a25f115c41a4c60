"""`dpt.torch.deform` against torch's `grid_sample` with the same B-spline field: time and peak memory."""

import multiprocessing

import torch
from measuring import alternate, parser, print_header
from reconstruction import resident_bytes

import dpt.torch
from dpt.deformation import control_grid
from dpt.volumes import GridSpec


def make_inputs(side, spacing_mm, device):
    """Return a smooth volume, coefficients that shift it by about 3 mm along each axis, and the grid."""
    grid, random = GridSpec((side,) * 3, (1, 1, 1)), torch.Generator().manual_seed(0)
    wave = torch.sin(torch.arange(side) / 9)
    volume = wave[:, None, None] * wave[:, None] + wave
    coefficients = 8 * torch.randn(*control_grid(grid, spacing_mm).shape, 3, generator=random)
    return *(tensor.to(device).requires_grad_() for tensor in (volume, coefficients)), grid


def make_places(coefficients, side):
    """Evaluate the spline one axis at a time. It reproduces the voxels' own places, so they cost nothing."""
    count = len(coefficients)
    knots = (torch.arange(count) - 1) * side / (count - 3) - 0.5
    gaps = ((torch.arange(side)[:, None] - knots) * (count - 3) / side).abs().to(coefficients)
    basis = ((2 - gaps).clamp(min=0) ** 3 - 4 * (1 - gaps).clamp(min=0) ** 3) / 6
    places = coefficients + torch.stack(torch.meshgrid(*[knots] * 3, indexing="ij")[::-1], -1).to(
        coefficients
    )
    places = basis @ (places * 2 / (side - 1) - 1)
    places = (basis @ places.flatten(2)).flatten(1)
    return (basis @ places).reshape(1, side, side, side, 3)


def sample(volume, places):
    options = {"padding_mode": "border", "align_corners": True}
    return torch.nn.functional.grid_sample(volume[None, None], places, **options)[0, 0]


def step(name, volume, coefficients, grid, places=None):
    """Return the deformed volume, and the gradients of half its sum of squares."""
    if name == "dpt":
        deformed = dpt.torch.deform(volume, coefficients, grid)
    else:
        deformed = sample(volume, make_places(coefficients, len(volume)) if places is None else places)
    field = coefficients if places is None else places
    return deformed.detach(), *torch.autograd.grad(deformed, (volume, field), deformed.detach())


def measure_peak(name, side, spacing_mm):
    step(name, *make_inputs(8, 4, "cpu"))
    inputs = make_inputs(side, spacing_mm, "cpu")
    before = resident_bytes("VmRSS")
    step(name, *inputs)
    return resident_bytes("VmHWM") - before


def compare(side, spacing_mm, device):
    inputs = make_inputs(side, spacing_mm, device)
    for ours, theirs in zip(step("dpt", *inputs), step("torch", *inputs), strict=True):
        assert (ours - theirs).norm() < 2e-3 * theirs.norm()
    places = make_places(inputs[1], side).detach().requires_grad_()
    calls = {
        "dpt": lambda: step("dpt", *inputs),
        "torch": lambda: step("torch", *inputs),
        "grid_sample alone": lambda: step("torch", *inputs, places),
    }
    seconds = alternate(calls, rounds=3)
    print(f"\n{side}³ voxels, control points every {spacing_mm} mm")
    for name, time in seconds.items():
        print(f"{name}: {time:.3f} s, {time / seconds['dpt']:.1f} times dpt's")
    for name in ("dpt", "torch") if device == "cpu" else ():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(
                f"{name}: {pool.apply(measure_peak, (name, side, spacing_mm)) / 1e6:.0f} MB more at its peak"
            )


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--side", type=int, default=256)
    options.add_argument("--spacing-mm", type=float, default=16)
    arguments = options.parse_args()
    print_header("Deformation", arguments.device, "torch")
    compare(arguments.side, arguments.spacing_mm, arguments.device)
