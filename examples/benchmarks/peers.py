"""dpt's grids and views in the terms of RTK and nanodrr, which run on as many threads as dpt."""

import warnings

import numpy as np

import dpt


def load_rtk():
    """Return (itk, RTK)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        import itk
        from itk import RTK

    itk.MultiThreaderBase.SetGlobalDefaultNumberOfThreads(dpt.get_num_threads())
    return itk, RTK


def rtk_volume(values, grid):
    itk, _ = load_rtk()
    image = itk.image_from_array(np.ascontiguousarray(values, dtype=np.float32).reshape(grid.shape))
    image.SetSpacing(grid.spacing_mm)
    image.SetOrigin(grid.origin_mm)
    image.SetDirection(itk.matrix_from_array(np.reshape(grid.orientation, (3, 3))))
    return image


def rtk_geometry(views):
    """Each view's detector coordinates start at its middle, as `rtk_projections` has them."""
    itk, rtk = load_rtk()
    geometry = rtk.ThreeDCircularProjectionGeometry.New()
    point, vector = itk.Point[itk.D, 3], itk.Vector[itk.D, 3]
    for view in views:
        middle = view.pixel_centre((view.shape[0] - 1) / 2, (view.shape[1] - 1) / 2).tolist()
        if not geometry.AddProjection(point(view.source_mm), point(middle), vector(view.u), vector(view.v)):
            raise ValueError(f"RTK refuses {view}")
    return geometry


def rtk_projections(views, depths=None):
    itk, _ = load_rtk()
    (rows, columns), pitch = views[0].shape, views[0].spacing_mm
    shape = (len(views), rows, columns)
    image = itk.image_from_array(
        np.zeros(shape, np.float32) if depths is None else np.float32(depths).reshape(shape)
    )
    image.SetSpacing([*pitch, 1.0])
    image.SetOrigin([-(columns - 1) / 2 * pitch[0], -(rows - 1) / 2 * pitch[1], 0.0])
    return image


def _rtk_call(name, blank, given, views):
    itk, rtk = load_rtk()
    image_type = itk.Image[itk.F, 3]
    stage = getattr(rtk, name)[image_type, image_type].New()
    stage.SetInput(0, blank)
    stage.SetInput(1, given)
    stage.SetGeometry(rtk_geometry(views))
    stage.InPlaceOff()

    def call():
        stage.Modified()
        stage.Update()
        return itk.array_view_from_image(stage.GetOutput())

    return call


def rtk_projector(mu, grid, views):
    """Return a call that gives RTK's Joseph projection, (V, rows, columns), in a buffer that it reuses."""
    return _rtk_call(
        "JosephForwardProjectionImageFilter", rtk_projections(views), rtk_volume(mu, grid), views
    )


def rtk_back_projector(depths, grid, views):
    """Return a call that gives RTK's Joseph back projection, (nz, ny, nx), in a buffer that it reuses."""
    blank = rtk_volume(np.zeros(grid.shape, np.float32), grid)
    return _rtk_call("JosephBackProjectionImageFilter", blank, rtk_projections(views, depths), views)


def nanodrr_subject(mu, grid, device="cpu"):
    """The same attenuation as dpt gets, in the same world."""
    import torch
    from nanodrr.data import Subject
    from torchio import ScalarImage

    torch.set_num_threads(dpt.get_num_threads())
    image = ScalarImage(
        tensor=torch.from_numpy(np.reshape(mu, grid.shape).T.copy())[None], affine=grid.affine
    )
    return Subject.from_images(image, convert_to_mu=False).to(device)


def nanodrr_camera(view, device="cpu"):
    """Return (k_inv, rt_inv, sdd, height, width), the arguments of `nanodrr.drr.render` after the subject."""
    import torch

    axes = np.column_stack([view.u, view.v, np.cross(view.u, view.v)])
    corner = view.pixel_centre(-0.5, -0.5) - view.source_mm
    axes[:, 2] *= np.sign(corner @ axes[:, 2])
    x, y, sdd = corner @ axes
    k_inv = np.array([[view.spacing_mm[0], 0, x], [0, view.spacing_mm[1], y], [0, 0, sdd]]) / sdd
    rt_inv = np.eye(4)
    rt_inv[:3] = np.column_stack([axes, view.source_mm])
    tensors = (
        torch.tensor(np.array([value]), dtype=torch.float32, device=device) for value in (k_inv, rt_inv, sdd)
    )
    return *tensors, *view.shape
