"""`se3_exp` against the matrix exponential, and `ncc` against NumPy's correlation."""

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import sliding_window_view
from scipy.linalg import expm
from scipy.ndimage import sobel

from dpt.contracts import ContractError
from dpt.torch import ncc, se3_exp

RNG = np.random.default_rng(0)
A, B = RNG.normal(size=(2, 9, 11))


@pytest.mark.parametrize("angle", [0, 1e-9, 0.0999, 0.1001, 1, np.pi, 9])
def test_se3_exp_is_the_matrix_exponential_with_smooth_derivatives(angle):
    x, y, z = turn = angle * np.array([2, -6, 3]) / 7
    twist = torch.tensor([30, -20, 10, *turn], requires_grad=True)
    expected = expm([[0, -z, y, 30], [z, 0, -x, -20], [-y, x, 0, 10], [0, 0, 0, 0]])
    np.testing.assert_allclose(se3_exp(twist.expand(2, 3, 6))[1, 2].detach(), expected, atol=1e-12)
    assert torch.autograd.gradcheck(se3_exp, twist, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(se3_exp, twist, fast_mode=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_se3_exp_is_rigid_under_autocast(dtype):
    with torch.autocast("cpu"):
        rotation = se3_exp(torch.ones(6, dtype=dtype))[:3, :3]
    torch.testing.assert_close(rotation.T @ rotation, torch.eye(3), rtol=0, atol=3e-7)


def correlation(a, b, patch):
    windows = (sliding_window_view(image, (patch, patch) if patch else image.shape) for image in (a, b))
    pairs = zip(*(w.reshape(-1, w[0, 0].size) for w in windows), strict=True)
    return np.mean([np.corrcoef(*pair)[0, 1] for pair in pairs])


@pytest.mark.parametrize("gradient", [False, True])
@pytest.mark.parametrize("patch", [None, 4])
def test_ncc_is_pearsons_correlation_whatever_the_offset_and_scale(patch, gradient):
    pairs = (
        [[sobel(image, axis)[1:-1, 1:-1] for image in (A, B)] for axis in (0, 1)] if gradient else [(A, B)]
    )
    expected = np.mean([correlation(a, b, patch) for a, b in pairs])
    a, others = torch.tensor(A, requires_grad=True), torch.tensor(np.array([B, 1e-9 * B, B + 1e5, A, -A]))
    scores = ncc(a, others, patch=patch, gradient=gradient)
    np.testing.assert_allclose(scores.detach(), [expected] * 3 + [1, -1], atol=1e-9)
    assert torch.autograd.gradcheck(
        lambda a: ncc(a, others[0], patch=patch, gradient=gradient), a, fast_mode=True
    )


@pytest.mark.parametrize("options", [{}, {"patch": 3}, {"gradient": True}])
@pytest.mark.parametrize("level", [0.0, 0.1])
def test_a_constant_image_scores_zero_with_a_finite_gradient(options, level):
    flat = torch.full(A.shape, level, requires_grad=True)
    score = ncc(flat, torch.tensor(A).float(), **options)
    score.backward()
    assert (score.item(), score.dtype) == (0, torch.float32)
    assert flat.grad.isfinite().all()


def test_flat_patches_count_for_nothing():
    image = torch.tensor(np.hstack([np.zeros((3, 6)), A[:3, :4]]))
    assert ncc(image, image, patch=3).item() == pytest.approx(4 / 8)


@pytest.mark.parametrize(
    ("call", "match"),
    [
        (lambda: se3_exp(torch.zeros(4, 4)), r"\(\.\.\., 6\) is needed"),
        (lambda: ncc(torch.zeros(3, 4), torch.zeros(4, 3)), "of one size"),
        (lambda: ncc(torch.zeros(2, 3, 4), torch.zeros(3, 3, 4)), "broadcast"),
        (lambda: ncc(torch.zeros(4, 9), torch.zeros(4, 9), patch=3, gradient=True), "at least 5x5"),
        (lambda: ncc(torch.zeros(4, 9), torch.zeros(4, 9), patch=1), "patch is 1"),
    ],
)
def test_bad_input_is_named(call, match):
    with pytest.raises(ContractError, match=match):
        call()
