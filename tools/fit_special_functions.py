"""Writes src/hlow/hlo/formulas/special_tables.py: python tools/fit_special_functions.py (needs mpmath).

Each table interpolates a smooth factor of a function at Chebyshev points, with the fewest terms that stay
within a third of the type's epsilon. hlo/special.py shows how each factor is used.
"""

import functools
from pathlib import Path

import mpmath as mp
import numpy as np

mp.mp.dps = 60
TARGET = Path(__file__).parent.parent / "src/hlow/hlo/formulas/special_tables.py"
HEADER = '''"""Polynomials for hlo.special, written by tools/fit_special_functions.py.

By the width of the float type, each table lists pieces: (upper end, centre, coefficients). A piece is a
polynomial in the distance from its centre, highest power first.
"""

Table = dict[int, tuple[tuple[float, float, tuple[float, ...]], ...]]

# fmt: off
'''


def erfc_factor(u):
    a = 3 * u / (1 - u)
    return ((1 + 2 * a) * mp.exp(a * a) * mp.erfc(a) - 1) / u


def erf_inv_factor(v):
    x = mp.sqrt(1 - mp.exp(4 - v * v))
    return mp.erfinv(x) / x


def bessel_i1e_factor(u):
    a = 4 / u - 4
    return mp.besseli(1, a) * mp.exp(-a) * (1 + a) ** 1.5 / a


def lgamma_factor(v):
    x = mp.exp(v)
    return mp.loggamma(x) * (x + 1) / ((x - 1) * (x - 2))


def lgamma_tail(u):
    x = 1 / mp.sqrt(u)
    return (mp.loggamma(x) - (x - 0.5) * mp.log(x) + x - mp.log(2 * mp.pi) / 2) * x


def digamma_factor(v):
    x = mp.exp(v)
    return mp.digamma(x) * x / (x - DIGAMMA_ROOT)


def digamma_tail(u):
    x = 1 / mp.sqrt(u)
    return (mp.log(x) - 1 / (2 * x) - mp.digamma(x)) / u


DIGAMMA_ROOT = mp.findroot(mp.digamma, 1.46)

# name: (factor, ends of the pieces in f32, ends in f64, the size that errors are relative to if not its own)
FITS = {
    "ERFC": (erfc_factor, (0, 0.78), (0, 0.902), 1),
    "ERF_INV": (erf_inv_factor, (2, 3, 4.47), (2, 3, 4.25, 6.33), None),
    "BESSEL_I1E": (bessel_i1e_factor, (0, 0.4, 1), (0, 0.2, 0.5, 1), None),
    "LGAMMA": (lgamma_factor, (-0.7, 2.08), (-0.7, 2.08), None),
    "LGAMMA_TAIL": (lgamma_tail, (0, 1 / 64), (0, 1 / 64), 8),
    "DIGAMMA": (digamma_factor, (-0.7, 2.08), (-0.7, 2.08), None),
    "DIGAMMA_TAIL": (digamma_tail, (0, 1 / 64), (0, 1 / 64), 8),
}


def fit(factor, low, high, dtype, scale):
    centre = float(dtype((low + high) / 2))
    low, high = mp.mpf(low) + 1e-12, mp.mpf(high) - 1e-12  # some factors are 0/0 at an end
    factor = functools.cache(factor)
    samples = [(v, factor(v)) for v in mp.linspace(low, high, 100)]
    for count in range(2, 40):
        terms = mp.chebyfit(lambda t: factor(t + centre), [low - centre, high - centre], count)
        error = max(abs(mp.polyval(terms, v - centre) - want) / (scale or abs(want)) for v, want in samples)
        if error < float(np.finfo(dtype).eps) / 3:
            return centre, [str(dtype(float(term))) for term in terms]
    raise ValueError(f"{factor.__name__} needs more pieces")


def main():
    lines = [HEADER]
    for name, (factor, single, double, scale) in FITS.items():
        lines.append(f"{name}: Table = {{\n")
        for bits, dtype, ends in ((32, np.float32, single), (64, np.float64, double)):
            lines.append(f"    {bits}: (\n")
            for low, high in zip(ends, ends[1:]):
                centre, terms = fit(factor, low, high, dtype, scale)
                print(f"{name} f{bits} up to {high}: {len(terms)} terms")
                lines.append(f"        ({high}, {centre}, (\n")
                width = 3 if bits == 64 else 6
                rows = [terms[at : at + width] for at in range(0, len(terms), width)]
                lines += [f"            {', '.join(row)},\n" for row in rows]
                lines.append("        )),\n")
            lines.append("    ),\n")
        lines.append("}\n")
    TARGET.write_text("".join(lines))


if __name__ == "__main__":
    main()
