"""Neither graph of a long attention holds its scores, and none are saved between them."""

import pytest
import torch
import torch.nn.functional as F
from support.torch_checks import check, compiled, exported, random

import hlow

HEADS, TOKENS = 4, 4099
SCORES = 4 * HEADS * TOKENS**2


def triangle():
    return torch.ones(TOKENS, TOKENS, dtype=torch.bool).tril()


FORMS = {
    "grouped": lambda q, k, v: F.scaled_dot_product_attention(
        q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True
    ),
    "masked": lambda q, k, v: F.scaled_dot_product_attention(q, k, v, triangle() & (v[0, 0, :, 0] > -1)),
    "spelled out": lambda q, k, v: (q @ k.mT).masked_fill(~triangle(), -torch.inf).softmax(-1) @ v,
}


def assert_no_scores(programs):
    for text in programs:
        memory = hlow.compile(text, threads=1).memory
        assert memory.temp_bytes + memory.result_bytes < SCORES / 3


@pytest.mark.parametrize("name", FORMS)
def test_training(name, programs):
    check(
        FORMS[name], *(random(1, HEADS, TOKENS, 8).requires_grad_() for _ in range(3)), atol=1e-4, rtol=1e-4
    )
    assert_no_scores(programs)


def test_dropout_is_drawn_again_in_strips(programs):
    q, k, v = (random(1, HEADS, TOKENS, 8).requires_grad_() for _ in range(3))
    total = compiled(lambda *inputs: F.scaled_dot_product_attention(*inputs, dropout_p=0.5))(q, k, v).sum()
    total.backward()
    # The result is linear in the values, so this holds only if both graphs drop the same weights.
    torch.testing.assert_close((v.grad * v).sum(), total, atol=1e-2, rtol=1e-4)
    assert_no_scores(programs)


def test_export():
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    inputs = [random(HEADS, TOKENS, 8) for _ in range(3)]
    executable = exported(attend, *inputs)
    assert executable.memory.temp_bytes < SCORES / 3
    torch.testing.assert_close(torch.from_numpy(executable(*(x.numpy() for x in inputs))), attend(*inputs))


def test_a_matmul_that_is_compared_with_its_maximum_is_not_recomputed(programs):
    check(
        lambda q, k: (q @ k.T).amax(1),
        random(TOKENS, 8).double().requires_grad_(),
        random(TOKENS, 8).double(),
    )
    assert programs[1].count(" dot(") == 1
