"""Programs for the tests of dumps and explanations."""

import numpy as np

ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"

# Two matmuls with a loop and a sort between them: several kernels, and several passes with work to do.
MIXED = f"""HloModule mixed
{ADD}
less {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=LT }}
scaled {{ v = f32[8,16] parameter(0)  ROOT t = f32[8,16] tanh(v) }}
more {{
  s = (s32[], f32[8,16]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  n = s32[] constant(40)
  ROOT c = pred[] compare(i, n), direction=LT
}}
step {{
  s = (s32[], f32[8,16]) parameter(0)
  i = s32[] get-tuple-element(s), index=0
  v = f32[8,16] get-tuple-element(s), index=1
  one = s32[] constant(1)
  next = s32[] add(i, one)
  waved = f32[8,16] cosine(v)
  mixed = f32[8,16] subtract(v, waved)
  ROOT t = (s32[], f32[8,16]) tuple(next, mixed)
}}
ENTRY main {{
  x = f32[8,16] parameter(0)
  w = f32[16,16] parameter(1)
  first = f32[8,16] dot(x, w), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}
  bent = f32[8,16] call(first), to_apply=scaled
  zero = s32[] constant(0)
  start = (s32[], f32[8,16]) tuple(zero, bent)
  loop = (s32[], f32[8,16]) while(start), condition=more, body=step
  end = f32[8,16] get-tuple-element(loop), index=1
  flipped = f32[8,16] negate(end)
  back = f32[8,16] negate(flipped)
  grown = f32[8,16] exponential(back), metadata={{op_name="f/exp" source_file="model.py" source_line=2}}
  shifted = f32[8,16] add(grown, x)
  ordered = f32[8,16] sort(shifted), dimensions={{1}}, to_apply=less
  nothing = f32[] constant(0)
  ROOT sums = f32[8] reduce(ordered, nothing), dimensions={{1}}, to_apply=add
}}"""

X, W = (np.random.default_rng(0).standard_normal(dims, np.float32) / 4 for dims in ((8, 16), (16, 16)))


def mixed_in_numpy():
    v = np.tanh(X.astype(float) @ W)
    for _ in range(40):
        v = v - np.cos(v)
    return (np.exp(v) + X).sum(1)
