"""Install dpt from a wheel built out of the sdist, and from git, and run it outside the checkout."""

import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MOST_WHEEL_BYTES = 6_000_000
SAVE_DATA = """
import dpt, numpy
dpt.io.save_volume(dpt.io.load_demo_ct(), "ct.nii")
scan = dpt.io.load_demo_scan()
numpy.save("scan.npy", scan.depths)
dpt.io.save_views(scan.views, "views.json")
"""
# A registration that is not trusted exits with a status of its own.
JOBS = (
    ("python", "-c", SAVE_DATA),
    ("dpt", "render", "ct.nii", "--orbit", "3", "-o", "xrays.tif"),
    ("dpt", "register", "ct.nii", "xrays.tif", "-o", "fit"),
    ("dpt", "reconstruct", "scan.npy", "--geometry", "views.json", "--pixels", "depth", "-o", "walnut.nii"),
)


def require(condition, fault):
    if not condition:
        sys.exit(f"check_package: {fault}")


def build_wheel(folder):
    clone = folder / "clone"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    # With no other flag, `build` makes the sdist and then the wheel out of it.
    built = subprocess.run(
        [sys.executable, "-m", "build", "--outdir", folder, clone], capture_output=True, text=True
    )
    require(built.returncode == 0, built.stdout + built.stderr)
    wheel = next(folder.glob("*.whl"))
    require(wheel.stat().st_size < MOST_WHEEL_BYTES, f"the wheel has {wheel.stat().st_size:,} bytes")
    tracked = subprocess.check_output(["git", "ls-files", "dpt", "kernels"], cwd=clone, text=True).split()
    wanted = {name if name.startswith("dpt/") else f"dpt/{name}" for name in tracked} - {"dpt/kernels"}
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    require(wanted == packed, f"the wheel and the source differ in {sorted(wanted ^ packed)}")
    print(f"{wheel.name}: {wheel.stat().st_size / 1e6:.2f} MB")
    return wheel


def try_install(source, folder, *commands):
    venv.create(folder / "venv", with_pip=True)

    def run(program, *arguments):
        return subprocess.run(
            [folder / "venv/bin" / program, *arguments], cwd=folder, capture_output=True, text=True
        )

    for command in (("pip", "install", "--no-compile", source), ("dpt", "demo", "-o", "out"), *commands):
        done = run(*command)
        require(done.returncode == 0, done.stderr)
    require(len(list(folder.glob("out/*.png"))) >= 2, "dpt demo wrote no pictures")
    for extra, code in (
        ("torch", "import dpt.torch"),
        ("spectral", "import dpt; dpt.Spectrum.from_tube(120)"),
    ):
        require(
            f"dpt-xray[{extra}]" in run("python", "-c", code).stderr,
            f"the missing extra {extra} is not named",
        )
    print(f"{source}: installs and runs without the extras")


with tempfile.TemporaryDirectory() as temporary:
    scratch = Path(temporary)
    try_install(build_wheel(scratch), scratch / "from-wheel", *JOBS)
    try_install(f"git+{ROOT.as_uri()}", scratch / "from-git")
