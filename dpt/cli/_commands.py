"""Each command's summary, examples and flags. Like `_flags`, this imports nothing that computes."""

import argparse
from pathlib import Path

from dpt._flaws import FLAWS
from dpt.cli import _flags as shared
from dpt.cli._flags import UNTRUSTED_STATUS
from dpt.cli._parsers import Command, Flags, Group, flag, repeated

_DEVICE = {
    "--device NAME": "cpu or cuda:N (default: CUDA when present)",
    "--backend NAME": "one that `dpt backends` lists (default: the fastest)",
}


def _flaw(text: str) -> str:
    if (name := text.lower().replace("-", " ").replace("_", " ")) not in FLAWS:
        raise argparse.ArgumentTypeError(f"{text!r} is none of {', '.join(FLAWS).replace('d p', 'd-p')}")
    return name


def _number_or_none(text: str) -> float | None:
    try:
        return None if text.lower() == "none" else float(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number or 'none'") from None


def _demo() -> Command:
    flags = {"-o --output DIR": flag("the folder for the pictures (default: dpt-demo)", default="dpt-demo")}
    return Command("render the chest CT that comes with dpt", ["dpt demo -o out"], [Group(None, flags)])


def _render() -> Command:
    examples = [
        "dpt render ct.nii.gz -o ap.png",
        "dpt render dicom_folder --angles 30 -15 --source-to-detector 1200 -o lao.dcm",
        "dpt render ct.nii.gz --kvp 120 --filter Al:2.5 --photons 5000 --seed 1 -o noisy.png",
        "dpt render ct.nii.gz --kvp 120 --scatter --grid-transmission 0.7 0.15 --collimator 300 250 -o a.png",
        "dpt render ct.nii.gz --kvp 80 --instrument wire.stl steel poses.json -o insertion.gif",
        "dpt render ct.nii.gz --orbit 36 -o turn.gif",
        "dpt render ct.nii.gz --geometry views.json --pose pose.json -o depths.tif",
        "dpt render ct.nii.gz --labels labels.nii.gz --names names.csv --keep 'rib_*' -o ribs.png",
    ]
    files: Flags = {
        "volume CT": "NIfTI, NRRD, MetaImage, DICOM, TIFF or .npy",
        "-o --output FILE": flag(
            ".png or .gif for a picture; .tif, .npy or .dcm for optical depth. Several views make numbered "
            ".png files, or one file of any other kind",
            required=True,
        ),
        "--save-geometry FILE": "also write the views, as .json or RTK .xml",
    }
    beam = {
        "--scatter": "add the photons that scatter in the volume, by Monte Carlo",
        "--photons COUNT": "per pixel in the open beam (default: 100000, or the file's)",
        "--seed N": "adds quantum noise, the same for the same seed",
        "--signal": flag("write what the detector records, in keV or photons, to .tif or .npy", default=None),
        **shared.describe_beam("--filter"),
        "--instrument FILE...": repeated(
            "a closed .stl, .obj or .ply in the volume's frame; its material, such as steel or TiO2:4.2 "
            "(with g/cm3); and optionally a file of poses that move it there. Repeat it for several",
            metavar=("MESH MATERIAL", "POSE"),
        ),
        "--mesh-unit MM": "the length of the meshes' unit (default: 1)",
    }
    about_beam = (
        "Without --kvp or --spectrum the beam is 70 keV. These flags need the extra 'spectral', and with\n"
        "them optical depth is -log(signal / open beam)."
    )
    computing: Flags = {
        "--integration {joseph,cell_gauss,midpoint}": flag("default: joseph", default="joseph"),
        "--samples N": "along each ray, for midpoint (default: 500)",
        "--numerics {fast,exact}": flag("default: fast", default="fast"),
        **_DEVICE,
    }
    groups = [Group(None, files), shared.VIEW, shared.GEOMETRY, shared.VOLUME]
    groups += Group("beam", beam, about_beam), Group("computing", computing)
    return Command("make radiographs of a CT", examples, groups)


def _info() -> Command:
    examples = [
        "dpt info dicom_folder",
        "dpt info geometry.xml --detector-size 512 512 --pixel-size 0.8",
        "dpt info ct.nii.gz --geometry views.json -o scene.png",
    ]
    files: Flags = {
        "file FILE": "a volume, radiograph, scan, geometry, pose, spectrum, table or mesh",
        "--as {volume,radiograph,scan,geometry,pose,spectrum,structures,mesh}": flag(
            "what the file is, where it could be either", dest="kind"
        ),
        "-o --output FILE": "draw source, detector and volume: .png, .svg or .pdf",
    }
    groups = [shared.VIEW, shared.GEOMETRY, shared.VOLUME, shared.IMAGE_VALUES, shared.SCAN_LAYOUT]
    summary = "say what dpt reads from a file, and draw its geometry"
    return Command(summary, examples, [Group(None, files), *groups])


def _register() -> Command:
    examples = [
        "dpt register ct.nii.gz ap.dcm lateral.dcm -o out",
        "dpt register ct.nii.gz a.tif b.tif --geometry views.json --initial start.tfm -o out",
        "dpt register ct.nii.gz side.png --view lateral --pixel-size 0.3 --source-to-detector 1200 \\\n"
        "    --source-to-isocentre 800 -o out",
        "dpt register ct.nii.gz cine.dcm --labels labels.nii.gz --keep 75 --search-mm 20 -o out",
        "dpt register radius.nrrd a.tif b.tif --body ulna.nrrd --initial anywhere --joint radius ulna -o out",
        "dpt register stem.stl hip.dcm --initial anywhere -o out",
    ]
    files: Flags = {
        "volume CT": "NIfTI, NRRD, MetaImage, DICOM, TIFF or .npy, in any units; or an implant's STL, OBJ or "
        "PLY",
        "images XRAY...": "DICOM, TIFF, PNG or .npy. Images with different views are registered together; "
        "images that share a view are a sequence, in which each frame starts from the last",
        "-o --output DIR": flag(
            "the folder for pose.json, pose.tfm (for 3D Slicer) and overlay.png; a sequence numbers them. "
            f"The exit status is {UNTRUSTED_STATUS} if any result is not trusted",
            required=True,
            type=Path,
        ),
    }
    starts = {
        "--initial FILE": "the pose to start from (default: the identity); or anywhere, if nothing is known; "
        "or ap, pa or lateral, if the first image is roughly that. Give one, or one for each body",
        "--point NUMBER...": "in place of --initial, a picked point: X Y Z in the CT, then ROW COLUMN in "
        "each view, or nan nan where it is hidden",
        "--mask FILE": "an image that is zero on pixels to ignore: one, or one for each view (default: "
        "ignore the collimator and burnt-in text)",
        "--body FILE": "one more volume or mesh that moves on its own, named by its file",
        "--joint PARENT CHILD": "two bodies' names, for their angles in the table",
    }
    search: Flags = {
        "--search-deg DEG": "how far the start may be off about each axis, up to 180 (default: 30)",
        "--search-mm MM": "and along each axis (default: 50, or less for small anatomy)",
        "--match {bone,all}": "what must match in a CT in HU (default: bone, since organs move)",
        "--free {all,translation}": "translation holds the start's rotation",
        "--mesh-unit MM": flag("of meshes (default: 1)", default=1.0),
        **_DEVICE,
    }
    calibration: Flags = {
        "--distance-error PERCENT": flag("of the distances from the source (default: 0.5)", default=0.5),
        "--shift-error MM": flag("of each view's place across its beam (default: 0)", default=0.0),
        "--angle-error DEG": flag("of each view's direction (default: 0)", default=0.0),
        "--refine-views": "fit two or more views with the pose, and write views.json",
    }
    sequences = {
        "--separate": "each word of --keep is a body of its own",
        "--table": "write poses.csv and its plot, as several bodies always do",
        "--gantry": "each image is a frame with a view of its own, as a gantry turns",
        "--no-overlays": "draw no overlays, which is faster",
    }
    deformation = {
        "--deformable": "then fit a smooth deformation; write deformed.nii, and field.nrrd for ITK and "
        "3D Slicer",
        "--rigid FILE": "with it, a label map of parts that stay rigid",
    }
    lists = {usage: repeated(meaning) for usage, meaning in starts.items()}
    groups = [
        Group(None, files),
        Group("starts, masks and bodies", lists, "Each of these may be repeated."),
        Group("registration", search),
        Group("how well the views are calibrated, as one sigma", calibration),
        Group("several bodies, and sequences", sequences),
        Group("anatomy that has changed shape", deformation),
        *(shared.VOLUME, shared.RADIOGRAPH_GEOMETRY, shared.IMAGE_VALUES),
    ]
    return Command("find the pose of a CT or an implant in X-ray images", examples, groups)


def _list_corrections() -> list[Group]:
    flaws: Flags = {
        "--auto": "correct what the data show of zingers, bad-pixels, rings, geometry, motion, drift, "
        "hardening and truncation; also writes the geometry, the recipe, and a slice before and after",
        "--recipe FILE": "an earlier run's .recipe.json: take its flags, grid and corrections of the scanner",
        "--only NAME...": flag("correct just these, known to be there", type=_flaw, action="extend"),
        "--skip NAME...": flag("leave these", type=_flaw, action="extend"),
    }
    beam = {
        "--scatter": "remove scatter, simulated by Monte Carlo in a first reconstruction; needs --kvp or "
        "--spectrum, and writes a slice before and after beside the output",
        # In this command --filter is that of the back projection.
        **shared.describe_beam("--tube-filter"),
    }
    about_beam = (
        "With --auto or --units hu, a spectrum makes the values those at its mean detected energy.\n"
        "These flags need the extra 'spectral'."
    )
    return [
        Group("corrections", flaws, "Each of the other three flags implies --auto."),
        Group("spectrum and scatter", beam, about_beam),
    ]


def _list_methods() -> list[Group]:
    method: Flags = {
        "--method {fdk,cgls,sart,tv,poisson}": flag(
            "tv suits few views, and poisson needs raw counts (default: fdk)", default="fdk"
        ),
        "--filter {ramp,shepp-logan,cosine,hamming,hann}": "for fdk (default: ramp)",
        "--iterations N": "default: cgls 20, sart 10, others until converged",
        "--subsets N": "for sart, tv and poisson: steps in a pass",
        "--regularisation FACTOR": "for tv and poisson: scales the smoothing that the noise suggests "
        "(default: what best predicts held-out views)",
        "--[no-]region-of-interest": "for the iterative methods: whether matter lies outside the grid "
        "(default: as the rays show)",
        "--device NAME": "cpu or cuda (default: cuda when present)",
        "--memory SIZE": "the most that the process may hold, such as 4G (default: what is free)",
        "--checkpoint FILE": flag(
            "resume from this file, and keep it (default: one beside the output, removed on success)",
            type=Path,
        ),
    }
    known: Flags = {
        "--weights FILE": "each ray's weight, laid out as the stored projections: one image, or a stack; 0 "
        "leaves it out",
        "--support FILE": "a volume that is 0 where the result must be 0",
        "--initial FILE": "a volume to start from",
        "--bounds LOWEST HIGHEST": flag(
            "on the attenuation, in 1/mm; either may be 'none'", type=_number_or_none
        ),
    }
    moving: Flags = {
        "--moving": "follow the breathing; the output is the mean position, with the signal and its plot "
        f"beside it. The exit status is {UNTRUSTED_STATUS} if the result is not trusted",
        "--prior CT": "an earlier CT of the patient, which lowers the noise",
        "--at VIEW FILE": repeated("write the volume at a view"),
        "--field VIEW FILE": repeated("write ITK's .nrrd displacement field to a view"),
    }
    return [
        Group("method", method),
        Group("what is known, for the iterative methods", known),
        Group("a breathing patient", moving, "VIEW is a number from 0, inhale or exhale."),
    ]


def _reconstruct() -> Command:
    examples = [
        "dpt reconstruct scan.h5 -o volume.nii.gz --auto",
        "dpt reconstruct cbct/ --geometry geometry.xml -o volume.nii.gz --scatter --kvp 120",
        "dpt reconstruct nikon_folder/ -o volume.zarr --memory 4G",
        "dpt reconstruct scan.txrm -o slice.png --slice --bin 2",
        "dpt reconstruct tiffs/ -o volume.tif --scan-angles 0 0.5 --pixel-size 0.2 "
        "--source-to-isocentre 300 --source-to-detector 900",
        "dpt reconstruct projections/ --geometry geometry.xml -o volume.nii.gz --method tv",
        "torchrun --nproc-per-node 4 -m dpt reconstruct scan.h5 -o volume.nii",
    ]
    files: Flags = {
        "scan SCAN": "a folder or stack of projections, .xtekct, .h5, .nxs, .txrm, .npz or .mat",
        "-o --output FILE": flag(
            ".nii, .nii.gz, .nrrd, .mha, .tif, .zarr or .dcm (a folder with a CT series), with a .png of "
            "three slices beside it; or with --slice, just a .png. A stopped run resumes when it is given "
            "again",
            required=True,
            type=Path,
        ),
    }
    output = {
        "--format {dicom,tiff-slices}": "make the output a folder with a file for each slice",
        "--units {per_mm,hu}": "default: per_mm, but hu for DICOM",
        "--water-per-mm MU": "for hu: water's attenuation (default: at 70 keV)",
        "--dtype {uint8,uint16}": "store whole numbers (default: FP32)",
        "--window LOW HIGH": "the values, in --units, of the lowest and highest whole number "
        "(default: all fit)",
    }
    patient = {
        "--isocentre X Y Z": "in the planning CT, in LPS and mm",
        "--patient-position CODE": "how the patient lay: HFS, FFP, HFDR...",
        "--planning-ct DICOM": "whose patient, study, frame and position the output takes",
    }
    only = "only the slice at this position along the rotation axis (default: the middle one)"
    grid: Flags = {
        "--voxel-size MM": "default: a pixel's size at the axis",
        "--size NX NY NZ": "default: all in view",
        "--centre X Y Z": "of the grid, in mm",
        "--slice MM": flag(only, nargs="?", const=True),
    }
    groups = [Group(None, files), Group("output", output), Group("a patient's scan", patient)]
    groups += *_list_corrections(), *_list_methods(), Group("volume", grid), *shared.SCAN
    return Command("turn a measured scan into a volume in 1/mm", examples, groups)


def _backends() -> Command:
    check = "run each formula, or those named, on every device, and compare it with the reference"
    flags: Flags = {
        "--check FORMULA": flag(check, nargs="*"),
        "--device NAME": "for --check: only cpu, or cuda:N",
    }
    summary = "list the back ends and what this machine would choose"
    return Command(summary, ["dpt backends", "dpt backends --check"], [Group(None, flags)])


COMMANDS = {
    describe.__name__[1:]: describe()
    for describe in (_demo, _render, _info, _register, _reconstruct, _backends)
}
