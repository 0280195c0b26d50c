"""Small programs for the GPU back ends, each with its inputs and NumPy's answer."""

import numpy as np

ADD = "add { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = f32[] add(a, b) }"


def module(entry, *others):
    return "\n".join(["HloModule test", *others, f"ENTRY main {{ {entry} }}"])


def normal(*dims, seed=0):
    return np.random.default_rng(seed).standard_normal(dims).astype(np.float32)


SQUARE = module("x = f32[1000] parameter(0) ROOT y = f32[1000] multiply(x, x)")

# Several launches, a constant and a temporary.
WEIGHTS = np.arange(-32, 32, dtype=np.float32).reshape(8, 8) / 16
LAYERS = module(
    f"""x = f32[8,8] parameter(0)
    w = f32[8,8] constant({str(WEIGHTS.tolist()).replace("[", "{").replace("]", "}")})
    y = f32[8,8] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
    t = f32[8,8] tanh(y)
    ROOT z = f32[8,8] dot(t, x), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}"""
)


def layers(x):
    return np.tanh(x.astype(np.float64) @ WEIGHTS) @ x


# Large enough to be summed by the whole grid.
TOTAL_SIZE = 1 << 17
TOTAL = module(
    f"""x = f32[{TOTAL_SIZE}] parameter(0) zero = f32[] constant(0)
    ROOT s = f32[] reduce(x, zero), dimensions={{0}}, to_apply=add""",
    ADD,
)


def loop(limit):
    """Reverses x and adds one, `limit` times. The state cannot be updated in place."""
    state = "(s32[], s32[], f32[2048])"
    parts = f"""s = {state} parameter(0) i = s32[] get-tuple-element(s), index=0
        n = s32[] get-tuple-element(s), index=1"""
    return module(
        f"""x = f32[2048] parameter(0) n = s32[] {limit} zero = s32[] constant(0)
        start = {state} tuple(zero, n, x) end = {state} while(start), condition=test, body=trip
        ROOT y = f32[2048] get-tuple-element(end), index=2""",
        f"test {{ {parts} ROOT more = pred[] compare(i, n), direction=LT }}",
        f"""trip {{ {parts} x = f32[2048] get-tuple-element(s), index=2
        one = s32[] constant(1) next = s32[] add(i, one) r = f32[2048] reverse(x), dimensions={{0}}
        step = f32[] constant(1) steps = f32[2048] broadcast(step), dimensions={{}}
        y = f32[2048] add(r, steps) ROOT t = {state} tuple(next, n, y) }}""",
    )


def looped(x, trips):
    for _ in range(trips):
        x = x[::-1] + np.float32(1)
    return x


def choice(selector):
    """Sorted for true or 0, then reversed, then doubled. Sorting keeps it from becoming a select."""
    branches = {
        "first": "sort(x), dimensions={0}, to_apply=less",
        "second": "reverse(x), dimensions={0}",
        "third": "add(x, x)",
    }
    names = list(branches)[: 2 if selector == "pred" else 3]
    return module(
        f"""x = f32[64] parameter(0) s = {selector}[] parameter(1)
        ROOT y = f32[64] conditional(s{", x" * len(names)}), branch_computations={{{", ".join(names)}}}""",
        "less { a = f32[] parameter(0) b = f32[] parameter(1) ROOT c = pred[] compare(a, b), direction=LT }",
        *(f"{name} {{ x = f32[64] parameter(0) ROOT y = f32[64] {branches[name]} }}" for name in names),
    )


def applying(function, type="f32"):
    return module(
        f"""x = {type}[300] parameter(0)
        ROOT y = {type}[300] custom-call(x), custom_call_target="{function}" """
    )
