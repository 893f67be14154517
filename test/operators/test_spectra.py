"""Complex tensors, Fourier transforms, and powers on their way into a root or a logarithm."""

import pytest
import torch
from helpers import TARGETS, U55, Fn
from operators.table import WEIGHTED, Row, as_test, each, wave
from torch import fft

import torch_ethosu
from torch_ethosu import testing
from torch_ethosu._support.sqnr import sqnr_db

real, X, WINDOW = torch.view_as_real, (3, 16), torch.hann_window(16)
TURNS = torch.polar(torch.ones(3, 8), wave(3, 8) * 3)


def spectrum(x, **options):
    return torch.stft(x, 16, 4, window=WINDOW, return_complex=True, **options)


ROWS = {
    "rfft": Row(
        each(
            lambda x: real(fft.rfft(x)),
            lambda x: fft.rfft(x, 12, norm="ortho").abs(),
            lambda x: fft.rfft(x, 8, 0).imag,
        ),
        X,
    ),
    "irfft": Row(lambda a, b: fft.irfft(torch.complex(a, b), 31), X, X, db=WEIGHTED),
    "fft_and_back": Row(lambda x: fft.ifft(fft.fft(x) * 1j).imag, X, db=WEIGHTED),
    "rfft2": Row(lambda x: fft.irfft2(fft.rfft2(x).conj()), (2, 6, 8), db=WEIGHTED),
    "stft": Row(
        each(
            lambda x: real(spectrum(x)),
            lambda x: spectrum(x[0], center=False, normalized=True, onesided=False).real,
            lambda x: torch.stft(x, 16, 5, 10, torch.hann_window(10), return_complex=True).abs(),
        ),
        (2, 64),
    ),
    "istft": Row(
        lambda x, mask: torch.istft(spectrum(x) * mask.sigmoid(), 16, 4, window=WINDOW, length=60),
        (2, 64),
        (2, 9, 17),
        db=WEIGHTED,
    ),
    "complex_product": Row(
        lambda a, b: real(torch.view_as_complex(a) * torch.view_as_complex(b).conj() - 0.5j),
        (4, 8, 2),
        (4, 8, 2),
    ),
    "rotary_embedding": Row(
        lambda x: real(torch.view_as_complex(x.reshape(3, 8, 2)) * TURNS).flatten(1), X
    ),
    "complex_data_movement": Row(
        lambda x: real(torch.cat(fft.rfft(x).chunk(3, 1)[::-1], 1).t()[1:].sum(1)), X
    ),
    "complex_quotient": Row(
        lambda a, b: real(torch.complex(a, b) / torch.polar(a.tanh() + 2, b)), X, X, db=(25, 60)
    ),
    "complex_matrix_product": Row(
        lambda a, b: real(torch.complex(a, b)[:, :3] @ TURNS), X, X, db=WEIGHTED
    ),
    "root_within_a_function_of_one_tensor": Row(
        each(
            lambda x: x / (x * x + 1).sqrt(),
            lambda x: x * (x**2 + x.cos() ** 2).sqrt().clamp_min(1e-6).reciprocal(),
        ),
        X,
    ),
    "root_mean_square": Row(lambda x: (x.square().mean(-1) / 2 + 1e-6).sqrt(), (32, 16)),
}

test_rows = as_test(ROWS)


@pytest.mark.parametrize("target", TARGETS)
def test_a_magnitude_keeps_its_quiet_parts(target):
    level = torch.logspace(-3, 0, 256)
    data, (a, b) = torch.randn(2, 64, 256) * level, torch.randn(2, 16, 256).clamp(-2, 2) * level
    model = Fn(lambda a, b: (a * a + b**2).sqrt())
    got = torch_ethosu.compile(model, (a, b), target, calibration=tuple(data))(a, b)
    assert sqnr_db(model(a, b), got) > 70
    assert sqnr_db(model(a, b)[:, :32], got[:, :32]) > 25


@pytest.mark.parametrize(
    ("power", "target", "flow"),
    [
        (2, U55, "compile"),
        pytest.param(2, TARGETS[1], "three-object", marks=pytest.mark.slow),
        pytest.param(1, TARGETS[1], "compile", marks=pytest.mark.slow),
    ],
)
def test_a_log_mel_front_end_spans_60_db(power, target, flow):
    def front_end(self, x):
        bins = torch.stft(x, 64, 32, window=self.window, return_complex=True).abs()
        return (self.bank @ (bins**2 if power == 2 else bins)).clamp(min=1e-9).log10()

    bank = (1 - (torch.arange(33) - torch.linspace(2, 30, 8)[:, None]).abs() / 4).clamp(min=0)
    model = Fn(front_end, window=torch.hann_window(64), bank=bank)
    calls = [[torch.randn(1, 1024) * torch.logspace(0, -3, 1024)] for _ in range(20)]
    result = testing.check(
        model, calls[0], target, calibration=calls[2:], evaluation=calls[:2], flow=flow
    )
    errors = (result.outputs[0][0] - result.expected[0][0]).abs() * 20 / power
    assert errors[..., -4:].mean() < 0.5, "in dB, in the quietest frames"


def test_a_loud_tone_does_not_leak_into_other_bins():
    time = torch.arange(256.0)
    data = torch.stack([(time * 0.3 + phase).sin() for phase in torch.linspace(0, 6, 9)])
    model = Fn(lambda x: real(fft.rfft(x * torch.hann_window(256))))
    got = torch_ethosu.compile(model, data[:1], calibration=data[1:])(data[:1])
    far = (got - model(data[:1]))[:, 40:]
    assert far.abs().max() < 1e-4 * model(data).abs().max()


def test_complex_operators_without_a_real_form_stay_on_the_cpu_together():
    x = torch.randn(2, 16)
    with pytest.warns(torch_ethosu.FallbackWarning, match="complex tensor enters or leaves"):
        compiled = torch_ethosu.compile(Fn(lambda x: fft.rfft(x.tanh())), x, calibration=x)
    assert sqnr_db(real(fft.rfft(x.tanh())), real(compiled(x))) > 30
