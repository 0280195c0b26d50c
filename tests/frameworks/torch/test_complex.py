"""Complex tensors, Fourier transforms and 8-bit floats."""

import math

import numpy as np
import pytest
import torch
from support.torch_checks import check, compiled, exported, random


def number(*dims, dtype=torch.complex128):
    return torch.randn(dims, dtype=dtype).requires_grad_()


def test_making_and_taking_apart():
    def function(z, x):
        made = torch.complex(x, x[0]), torch.polar(x.abs(), x), torch.view_as_complex(x[:, :2].contiguous())
        return made, z.real, z.imag, torch.view_as_real(z), z.abs(), z.angle(), x.angle(), z.sgn(), z.bool()

    check(function, number(3, 4), random(3, 4, dtype=torch.float64).requires_grad_())


def test_arithmetic():
    def function(z, w):
        functions = z.exp(), z.log10(), z.sqrt(), z.tanh(), z ** w[0, 0], z**2
        return functions, z * 2j + 1, z / w.T, z @ w, z.mH @ z, z.sum(0), z.cumprod(1), z.var(1), z == w.T

    check(function, number(3, 4), number(4, 3))


def test_lazily_conjugated_and_negated_views():
    def function(z, x):
        return z.conj(), z.imag, z.conj().imag * x, z * z.conj(), torch.view_as_real(z.resolve_conj())

    z = number(3, 4).detach().conj()
    check(function, z, z.imag)


def test_updates_through_views():
    def function(z):
        z.conj().imag.add_(1)
        z.real.mul_(2)
        return z * 1j

    z = torch.randn(5, dtype=torch.complex64)
    ours, eagers = z.clone(), z.clone()
    torch.testing.assert_close([compiled(function)(ours), ours], [function(eagers), eagers])


def test_either_part_counts():
    z = torch.tensor([0, 1j, 1, complex(0, math.inf), complex(math.nan, 0)])
    check(lambda z: (z.isinf(), z.isnan(), z.logical_not(), z[:2].any(), z.abs()), z)


@pytest.mark.parametrize("norm", ["backward", "ortho", "forward"])
def test_transforms(norm):
    def function(z, x):
        real = (
            torch.fft.rfft(x, 7, 1, norm),
            torch.fft.fft(x, norm=norm),
            torch.fft.irfft2(z, (4, 5), norm=norm),
        )
        return real, torch.fft.ifftn(z, dim=(2, 0), norm=norm), torch.fft.hfft(z, norm=norm)

    check(function, number(2, 3, 4), random(2, 6, 3, dtype=torch.float64).requires_grad_())


def test_a_transform_over_more_axes_than_hlos():
    check(
        lambda x: (y := torch.fft.rfftn(x), torch.fft.irfftn(y, x.shape)),
        random(2, 3, 2, 4, 5),
        atol=1e-4,
        rtol=0,
    )


def test_an_exported_log_mel_spectrogram():
    filters = torch.rand(8, 201)

    def function(audio):
        power = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True).abs() ** 2
        return (filters @ power[..., :-1]).clamp(min=1e-10).log10()

    audio = random(2, 1600)
    np.testing.assert_allclose(exported(function, audio)(audio.numpy()), function(audio), rtol=1e-5)


def test_an_export_takes_and_gives_complex_arrays():
    z = torch.randn(5, dtype=torch.complex64)
    np.testing.assert_allclose(
        exported(lambda z: (z * z).conj(), z)(z.numpy()), np.conj(z.numpy() ** 2), 1e-6
    )


def test_istft_needs_windows_that_overlap():
    def function(z, window):
        return torch.istft(z, 16, 8, 12, window)

    z = number(9, 5)
    check(function, z, torch.hann_window(12, dtype=torch.float64))
    with pytest.raises(RuntimeError, match="leave a gap"):
        compiled(function)(z, (torch.arange(12) < 6).double())


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz], ids=str)
def test_eight_bit_floats(dtype):
    x = torch.cat([random(20) * 50, torch.tensor([1e-3, 470, -1e6, math.inf, math.nan])])
    narrow, wide = compiled(lambda x, y: (x.to(dtype), y.float() * 2))(x, x.to(dtype))
    assert narrow.dtype is dtype
    torch.testing.assert_close([narrow.float(), wide / 2], [x.to(dtype).float()] * 2, equal_nan=True)


def test_a_scaled_product_of_eight_bit_floats():
    x, y = (random(*dims).to(torch.float8_e4m3fn) for dims in ((16, 32), (16, 32)))
    scales = torch.tensor(0.5), torch.tensor(3.0)
    found = compiled(lambda x, y: torch._scaled_mm(x, y.T, *scales, out_dtype=torch.float32))(x, y)
    torch.testing.assert_close(found, x.float() @ y.float().T * 1.5)
