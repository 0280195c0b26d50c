"""One row for each LAPACK routine: the arrays of jaxlib's custom call, and how LAPACK takes them.

An array is written `name:type[sizes]` for one item of the batch. The type is `int`, `real` or `complex`;
without one it is the routine's own. A result that has an operand's name starts out with that operand's value.

An argument names an array, a size or an option. `ldx` is the leading dimension of the array x, `x+1` skips
its first element, `~option` is the option's opposite, and a capital letter stands for itself.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import SimpleNamespace

from hlow.hlo import dtypes
from hlow.hlo.dtypes import DType

# The real and the complex routine of a row differ only in these arrays and arguments.
ONLY_REAL = {"wi"}
ONLY_COMPLEX = {"rwork", "lrwork"}

# Work arrays leave room for LAPACK's blocked algorithms: a panel this wide, and the block reflector's factor.
_PANEL = 32
_REFLECTOR = 65 * 64

# A letter option lists its letters. A flag maps False and True to letters. An integer option is `int`.
Option = str | tuple[str, str] | type[int]
# Has the sizes and options by name, `k = min(m, n)` unless an operand gives it, and `is_complex`.
Facts = SimpleNamespace


@dataclass(frozen=True)
class Routine:
    name: str
    operands: str
    results: str
    arguments: str
    work: str = ""
    options: Mapping[str, Option] = field(default_factory=dict)
    sizes: Callable[[Facts], dict[str, int]] = lambda facts: {}
    complex_name: str = ""
    # (what must hold, in words; its test)
    rule: tuple[str, Callable[[Facts], bool]] = ("", lambda facts: True)
    # The arguments describe the transposed problem, so row-major matrices are passed as they are.
    row_major: bool = False
    # Iterations can hang or print on NaN and infinity, so such an `a` gets this `info` and no call.
    not_finite: int = 0
    # The result `a` is only room to work in.
    destroys_a: bool = False


def _symmetric_eigen_sizes(facts: Facts) -> dict[str, int]:
    n = facts.n
    return {
        "lwork": (1 if facts.is_complex else 2) * n * n + (6 + _PANEL) * n + _REFLECTOR,
        "lrwork": 2 * n * n + 5 * n + 1,
        "liwork": 5 * n + 3,
    }


def _general_eigen_sizes(facts: Facts) -> dict[str, int]:
    return {"lwork": (4 + 2 * _PANEL) * facts.n + _REFLECTOR, "lrwork": 2 * facts.n}


def _singular_value_sizes(facts: Facts, real_squares: int, complex_squares: int) -> dict[str, int]:
    m, n, k, longer = facts.m, facts.n, facts.k, max(facts.m, facts.n)
    squares = 0 if facts.mode == "N" else complex_squares if facts.is_complex else real_squares
    panels = 3 * k + (longer if facts.mode == "A" else 0)
    return {
        # With no vectors to compute, their arrays have whatever size the module says.
        "p": {"A": m, "S": k}.get(facts.mode, -1),
        "q": {"A": n, "S": k}.get(facts.mode, -1),
        "lwork": squares * k * k + 10 * k + longer + _PANEL * panels + _REFLECTOR,
    }


def _divide_and_conquer_sizes(facts: Facts) -> dict[str, int]:
    k, longer = facts.k, max(facts.m, facts.n)
    rwork = 7 * k if facts.mode == "N" else k * max(5 * k + 5, 2 * longer + 2 * k + 1)
    return {**_singular_value_sizes(facts, 4, 2), "lrwork": rwork, "liwork": 8 * k}


_SINGULAR_VALUE_RESULTS = "a[m,n] s:real[k] u[m,p] vt[q,n] info:int[]"

ROUTINES = [
    Routine(
        "potrf",
        operands="a[n,n]",
        results="a[n,n] info:int[]",
        arguments="~uplo n a lda info",
        options={"uplo": "LU"},
        row_major=True,
    ),
    Routine(
        "trsm",
        operands="a[k,k] b[m,n]",
        results="b[m,n]",
        arguments="~side ~uplo trans_x diag n m one a lda b ldb",
        options={"side": "LR", "uplo": "LU", "trans_x": "NTC", "diag": "NU"},
        rule=("a must fit that side of b", lambda f: f.k == (f.m if f.side == "L" else f.n)),
        row_major=True,
    ),
    Routine(
        "getrf",
        operands="a[m,n]",
        results="a[m,n] pivots:int[k] info:int[]",
        arguments="m n a lda pivots info",
    ),
    Routine(
        "geqrf",
        operands="a[m,n]",
        results="a[m,n] tau[k]",
        work="work[lwork] info:int[]",
        arguments="m n a lda tau work lwork info",
        sizes=lambda f: {"lwork": _PANEL * f.n + 1},
    ),
    Routine(
        "geqp3",
        operands="a[m,n] columns:int[n]",
        results="a[m,n] columns:int[n] tau[k]",
        work="work[lwork] rwork:real[lrwork] info:int[]",
        arguments="m n a lda columns tau work lwork rwork info",
        sizes=lambda f: {"lwork": (2 + _PANEL) * (f.n + 1), "lrwork": 2 * f.n},
    ),
    Routine(
        "orgqr",
        complex_name="ungqr",
        operands="a[m,n] tau[k]",
        results="a[m,n]",
        work="work[lwork] info:int[]",
        arguments="m n k a lda tau work lwork info",
        sizes=lambda f: {"lwork": _PANEL * f.n + 1},
        rule=("rows >= columns >= reflectors must hold", lambda f: f.m >= f.n >= f.k),
    ),
    Routine(
        "ormqr",
        complex_name="unmqr",
        operands="a[p,q] tau[k] c[m,n]",
        results="c[m,n]",
        work="work[lwork] info:int[]",
        arguments="left transpose m n k a lda tau c ldc work lwork info",
        options={"left": ("R", "L"), "transpose": ("N", "adjoint")},
        sizes=lambda f: {"lwork": _PANEL * (f.n if f.left == "L" else f.m) + _REFLECTOR},
        rule=(
            "a must fit that side of c and hold every reflector",
            lambda f: f.p == (f.m if f.left == "L" else f.n) and f.k <= min(f.p, f.q),
        ),
    ),
    Routine(
        "syevd",
        complex_name="heevd",
        operands="a[n,n]",
        results="a[n,n] w:real[n] info:int[]",
        work="work[lwork] rwork:real[lrwork] iwork:int[liwork]",
        arguments="mode uplo n a lda w work lwork rwork lrwork iwork liwork info",
        options={"mode": "NV", "uplo": "LU"},
        sizes=_symmetric_eigen_sizes,
        not_finite=-4,
    ),
    Routine(
        "geev",
        operands="a[n,n]",
        results="w[n] wi[n] left:complex[n,n] right:complex[n,n] info:int[]",
        work="work[lwork] rwork:real[lrwork]",
        arguments="compute_left compute_right n a lda w wi left ldleft right ldright work lwork rwork info",
        options={"compute_left": "NV", "compute_right": "NV"},
        sizes=_general_eigen_sizes,
        not_finite=-4,
    ),
    Routine(
        "gees",
        operands="a[n,n]",
        results="a[n,n] vs[n,n] w[n] wi[n] selected:int[] info:int[]",
        work="work[lwork] rwork:real[lrwork]",
        arguments="mode sort null n a lda selected w wi vs ldvs work lwork rwork null info",
        options={"mode": "NV", "sort": "N"},
        sizes=_general_eigen_sizes,
        not_finite=-5,
    ),
    Routine(
        "gesdd",
        operands="a[m,n]",
        results=_SINGULAR_VALUE_RESULTS,
        work="work[lwork] rwork:real[lrwork] iwork:int[liwork]",
        arguments="mode m n a lda s u ldu vt ldvt work lwork rwork iwork info",
        options={"mode": "NSA"},
        sizes=_divide_and_conquer_sizes,
        not_finite=-4,
        destroys_a=True,
    ),
    Routine(
        "gesvd",
        operands="a[m,n]",
        results=_SINGULAR_VALUE_RESULTS,
        work="work[lwork] rwork:real[lrwork]",
        arguments="mode mode m n a lda s u ldu vt ldvt work lwork rwork info",
        options={"mode": "NSA"},
        sizes=lambda f: {**_singular_value_sizes(f, 1, 1), "lrwork": 5 * f.k},
        not_finite=-5,
        destroys_a=True,
    ),
    Routine(
        "gehrd",
        operands="a[n,n]",
        results="a[n,n] tau[steps] info:int[]",
        work="work[lwork]",
        arguments="n low high a lda tau work lwork info",
        options={"low": int, "high": int},
        sizes=lambda f: {"steps": max(f.n - 1, 0), "lwork": _PANEL * f.n + _REFLECTOR},
        rule=(
            "1 <= low <= high <= the matrix's order must hold",
            lambda f: 1 <= f.low <= f.high <= f.n or (f.low, f.high, f.n) == (1, 0, 0),
        ),
    ),
    Routine(
        "sytrd",
        complex_name="hetrd",
        operands="a[n,n]",
        results="a[n,n] d:real[n] e:real[steps] tau[steps] info:int[]",
        work="work[lwork]",
        arguments="uplo n a lda d e tau work lwork info",
        options={"uplo": "LU"},
        sizes=lambda f: {"steps": max(f.n - 1, 0), "lwork": _PANEL * f.n + 1},
    ),
    Routine(
        "gtsv",
        operands="dl[m] d[m] du[m] b[m,n]",
        results="dl[m] d[m] du[m] b[m,n] info:int[]",
        arguments="m n dl+1 d du b ldb info",
    ),
]

# Follows gttrf and the replacement of vanishing pivots.
PERTURBED_SOLVE = Routine(
    "gttrs",
    operands="dl[m] d[m] du[m] b[m,n]",
    results="b[m,n]",
    work="du2[m] pivots:int[m] info:int[]",
    arguments="N m n dl+1 d du du2 pivots b ldb info",
)

LETTERS = {dtypes.F32: "s", dtypes.F64: "d", dtypes.C64: "c", dtypes.C128: "z"}


def full_name(routine: Routine, dtype: DType) -> str:
    return LETTERS[dtype] + (dtype.is_complex and routine.complex_name or routine.name)


# Target -> its routine, and its element type unless the operands choose it.
TARGETS: dict[str, tuple[Routine, DType | None]] = {
    f"lapack_{full_name(routine, dtype)}_ffi": (routine, dtype) for routine in ROUTINES for dtype in LETTERS
} | {"tridiagonal_solve_perturbed_ffi": (PERTURBED_SOLVE, None)}
