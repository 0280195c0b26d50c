"""Valid HLO text that between them spells every attribute, for round trips and for fuzzing."""

_COMBINERS = """
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT sum = f32[] add(a, b)
}
ge {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = pred[] compare(a, b), direction=GE, type=TOTALORDER
}
double {
  p = f32[4] parameter(0)
  ROOT twice = f32[4] add(p, p)
}
negated {
  p = f32[4] parameter(0)
  ROOT n = f32[4] negate(p)
}
small {
  p = f32[4] parameter(0)
  first = f32[1] slice(p), slice={[0:1]}
  scalar = f32[] reshape(first)
  limit = f32[] constant(-100)
  ROOT c = pred[] compare(scalar, limit), direction=LT
}
"""

BODIES = {
    "movement": """
        x = f32[4,6]{0,1} parameter(0), metadata={op_name="a/b" op_type="T" source_file="f.py" source_line=3}
        i = s32[] parameter(1)
        zero = f32[] constant(-0.0)
        s = f32[2,3] slice(x), slice={[1:3], [0:6:2]}
        p = f32[4,6] pad(s, zero), padding=1_1_0x-1_2_1
        t = f32[6,4] transpose(p), dimensions={1,0}
        r = f32[6,4] reverse(t), dimensions={0}
        d = f32[2,4] dynamic-slice(r, i, i), dynamic_slice_sizes={2,4}
        u = f32[6,4] dynamic-update-slice(r, d, i, i)
        c = f32[8,4] concatenate(u, d), dimensions={0}
        n = f32[8,4] iota(), iota_dimension=1
        m = f32[8,4] multiply(c, n)
        low = f32[8,4] reduce-precision(m), exponent_bits=5, mantissa_bits=7
        b = f32[8,2,4] broadcast(low), dimensions={0,2}
        ROOT bytes = u8[8,2,4,4] bitcast-convert(b)
    """,
    "indexing": """
        x = f32[2,5,3] parameter(0)
        i = s32[2,4,1] constant({{{0},{9},{1},{3}}, {{-1},{2},{2},{4}}})
        g = f32[2,4,3] gather(x, i), offset_dims={2}, collapsed_slice_dims={1}, start_index_map={1},
            operand_batching_dims={0}, start_indices_batching_dims={0}, index_vector_dim=2,
            slice_sizes={1,1,3}
        ROOT s = f32[2,5,3] scatter(x, i, g), update_window_dims={2}, inserted_window_dims={1},
            scatter_dims_to_operand_dims={1}, input_batching_dims={0}, scatter_indices_batching_dims={0},
            index_vector_dim=2, to_apply=add
    """,
    "windows": """
        x = f32[2,6,4] parameter(0)
        k = f32[6,2,3] parameter(1)
        zero = f32[] constant(0)
        c = f32[6,2,5] convolution(x, k), dim_labels=b0f_oi0->fb0, feature_group_count=2,
            window={size=3 stride=2 pad=1_2 lhs_dilate=2 rhs_dilate=2 rhs_reversal=1}
        w = f32[3,2,5] reduce-window(c, zero), window={size=2x1x2 stride=2x1x1 pad=0_0x0_0x1_0}, to_apply=add
        s = f32[6,2,5] select-and-scatter(c, w, zero), window={size=2x1x1 stride=2x1x1},
            select=ge, scatter=add
        d = f32[2,3,6] dot(w, s), lhs_batch_dims={1}, rhs_batch_dims={1}, lhs_contracting_dims={2},
            rhs_contracting_dims={2}
        m = f32[2,3,6] map(d, d), dimensions={0,1,2}, to_apply=add
        ROOT r = f32[3] reduce(m, zero), dimensions={0,2}, to_apply=add
    """,
    "algorithms": """
        x = f32[2,4] parameter(0)
        s = f32[2,4] sort(x), dimensions={1}, is_stable=true, to_apply=ge
        t = (f32[2,2], s32[2,2]) topk(x), k=2, largest=false
        f = c64[2,3] fft(s), fft_type=RFFT, fft_length={4}
        a = f32[2,2] constant({{4, 1}, {1, 3}})
        l = f32[2,2] cholesky(a), lower=true
        y = f32[2,4] triangular-solve(l, x), left_side=true, lower=true, transpose_a=TRANSPOSE
        v = f32[2] constant({0.5, 2})
        n = f32[2,4] batch-norm-inference(y, v, v, v, v), epsilon=0.125, feature_index=0
        b = (f32[2,4], f32[2], f32[2]) batch-norm-training(y, v, v), epsilon=0.5, feature_index=0
        g = (f32[2,4], f32[2], f32[2]) batch-norm-grad(y, v, v, v, x), epsilon=0.5, feature_index=0
        state = u64[2] constant({1, 18446744073709551615})
        bits = (u64[2], u32[3]) rng-bit-generator(state), algorithm=rng_three_fry
        ROOT all = (c64[2,3], f32[2,4], (f32[2,2], s32[2,2])) tuple(f, n, t)
    """,
    "control": """
        x = f32[4] parameter(0)
        p = pred[] parameter(1)
        i = s32[] parameter(2)
        w = f32[4] while(x), condition=small, body=negated
        c = f32[4] conditional(p, w, x), true_computation=double, false_computation=negated
        d = f32[4] conditional(i, c, x, w), branch_computations={double, negated, double}
        t = (f32[4], s32[]) tuple(d, i)
        o = (f32[4], s32[]) opt-barrier(t)
        e = f32[4] get-tuple-element(o), index=0
        ROOT r = f32[4] call(e), to_apply=double
    """,
    "effects": r"""
        x = f32[2,3] parameter(0)
        zero = f32[] constant(0)
        one = f32[] constant(1)
        r = f32[4] rng(zero, one), distribution=rng_normal
        f = f32[4] fusion(r), kind=kCustom, calls=double, backend_config="{\"tile\": [8, 16]}"
        order = token[] after-all()
        late = f32[4] add-dependency(f, order)
        ROOT c = (f32[2,3]{0,1}, s32[]) custom-call(x, late), custom_call_target="a \"b\"\n",
            custom_call_has_side_effect=true, operand_layout_constraints={f32[2,3]{0,1}, f32[4]{0}},
            output_to_operand_aliasing={{0}: (0, {})}, api_version=API_VERSION_TYPED_FFI,
            backend_config="{uplo = 76 : ui8}\000\377",
            control-predecessors={r}
    """,
    "devices": """
        x = f32[4] parameter(0)
        sum = f32[4] all-reduce(x), channel_id=1, replica_groups={{0,1},{2,3}}, to_apply=add
        all = f32[8] all-gather(sum), dimensions={0}, replica_groups=[2,2]<=[2,2]T(1,0)
        next = f32[8] collective-permute(all), source_target_pairs={{0,1},{1,0}}
        order = token[] after-all()
        ROOT out = token[] outfeed(next, order), outfeed_shape=f32[8]{0}, outfeed_config="queue"
    """,
}
RUNNABLE = ["movement", "indexing", "windows", "algorithms", "control"]


def module_of(body, header="HloModule sample"):
    """A module whose entry may call add, ge, double, negated and small."""
    return f"{header}\n{_COMBINERS}\nENTRY main {{\n{body}\n}}\n"


SAMPLES = {name: module_of(body) for name, body in BODIES.items()}


def xla_fingerprint(program):
    """The lines of XLA's own printing of HLO text or a proto, with names made canonical."""
    from jaxlib import _hlo

    read = (
        _hlo.hlo_module_from_text
        if isinstance(program, str)
        else _hlo.HloModule.from_serialized_hlo_module_proto
    )
    options = _hlo.HloPrintOptions.fingerprint()
    options.print_large_constants = options.print_backend_config = True
    return sorted(read(program).to_string(options).splitlines()[1:])
