"""Random ops, against the distributions that SciPy gives."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from support.torch_checks import compiled, exported

import hlow

COUNT = 20_000


def assert_follows(values, distribution):
    """Kolmogorov's bound, which a true sample breaks once in 30,000 tries."""
    points, counts = np.unique(np.asarray(values, np.float64), return_counts=True)
    gap = abs(counts.cumsum() / counts.sum() - distribution.cdf(points)).max()
    assert gap < 2.35 / counts.sum() ** 0.5, distribution.dist.name


DRAWS = [
    (lambda x: torch.randint(-3, 9, x.shape), stats.randint(-3, 9)),
    (lambda x: torch.randint_like(x, 5), stats.randint(0, 5)),
    (lambda x: x.long().random_(), stats.uniform(0, 2.0**63)),
    (lambda x: torch.randint(-(2**63), 2**63 - 1, x.shape), stats.uniform(-(2.0**63), 2.0**64)),
    (lambda x: x.clone().exponential_(3), stats.expon(scale=1 / 3)),
    (lambda x: x.clone().geometric_(0.3), stats.geom(0.3)),
    (lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
    (lambda x: x.clone().log_normal_(0, 0.5), stats.lognorm(0.5)),
    (lambda x: torch.normal(x, x * 2), stats.norm(1, 2)),
    (lambda x: torch.randn(x.shape, dtype=torch.complex64).imag, stats.norm(0, 0.5**0.5)),
    (lambda x: F.rrelu(-x, 0.25, 0.5, training=True), stats.uniform(-0.5, 0.25)),
    (lambda x: torch._standard_gamma(x * 0.4), stats.gamma(0.4)),
    (lambda x: torch._sample_dirichlet(torch.stack([x * 2, x * 5], 1))[:, 0], stats.beta(2, 5)),
    (lambda x: torch.poisson(x * 3), stats.poisson(3)),
    (lambda x: torch.poisson(x * 40), stats.poisson(40)),
]


def test_each_op_draws_from_its_distribution():
    hlow.seed(0)
    found = exported(lambda x: [draw(x) for draw, _ in DRAWS], torch.ones(COUNT))(np.ones(COUNT, np.float32))
    for values, (_, distribution) in zip(found, DRAWS):
        assert_follows(values, distribution)


def test_multinomial():
    def function(weights):
        rows = weights.expand(COUNT, 4)
        return weights.multinomial(COUNT, True), rows.multinomial(1), rows.multinomial(3)

    weights = torch.tensor([1.0, 0, 6, 3])
    many, single, distinct = compiled(function)(weights)
    for picks in many, single[:, 0], distinct[:, 0]:
        assert_follows(picks, stats.rv_discrete(values=(range(4), [0.1, 0, 0.6, 0.3]))())
    assert (distinct.sort().values == torch.tensor([0, 2, 3])).all()
    for bad, complaint in (weights - 1, "negative"), (weights * 0, "sum to 0"):
        with pytest.raises(RuntimeError, match=complaint):
            compiled(function)(bad)


def test_an_export_draws_anew_at_each_call_until_it_is_seeded():
    def function(x):
        return F.dropout(x, 0.25), torch.rand_like(x), torch.rand_like(x), torch.randperm(COUNT)

    x = np.ones(COUNT, np.float32)
    executable = exported(function, torch.ones(COUNT))
    hlow.seed(3)
    dropped, first, second, order = executable(x)
    assert_follows(dropped > 0, stats.bernoulli(0.75))
    assert_follows(first + second, stats.triang(0.5, 0, 2))
    assert_follows((order[1:] - order[:-1]) % COUNT, stats.randint(1, COUNT))
    np.testing.assert_array_equal(np.sort(order), np.arange(COUNT))
    assert (executable(x)[1] != first).mean() > 0.99
    hlow.seed(3)
    np.testing.assert_array_equal(executable(x)[1], first)


@pytest.mark.filterwarnings("error::hlow.RecompilationWarning")
def test_dropout_of_any_length():
    length = {0: torch.export.Dim("length", max=COUNT)}
    executable = hlow.compile(
        torch.export.export(torch.nn.Dropout(0.25), (torch.ones(5),), dynamic_shapes=[length])
    )
    assert_follows(executable(np.ones(COUNT - 1, np.float32)) > 0, stats.bernoulli(0.75))
