import re
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
from support.decisions import ZEN_5, Decisions, array

from hlow import HlowError
from hlow.hlo import dtypes
from hlow.nests import index as ix
from hlow.nests.index import Var
from hlow.nests.ir import Constant, Load, Product
from hlow.nests.printer import print_nests
from hlow.nests.verifier import verify_nests
from hlow.target.matrix_units import MULTIPLY_ADD


def nests_of(function, *arguments):
    (run,) = Decisions(function, *arguments, machine=ZEN_5).runs
    verify_nests(run.schedule.nests)
    return run.schedule.nests


def centred(x):
    return x - x.max(1, keepdims=True)


def test_views_become_indices_and_tests():
    found = nests_of(lambda x: jnp.pad(x[::-2], (2, 0)) + 1, array(24))
    assert print_nests(found).splitlines()[2:] == [
        "for i0 < 14 (shared):",
        "  v0: f32 = arg0[-2*i0 + 27] if 2*i0 - 4 >= 0",
        "  v1: f32 = v0 if i0 - 2 >= 0 else 0.0",
        "  v2: f32 = add(v1, 1.0)",
        "  add0[i0] = v2",
    ]


def test_a_reduction_and_its_reader():
    assert print_nests(nests_of(centred, array(8, 100))).splitlines() == [
        "operands: arg0 f32[8,100]",
        "results: subtract1 f32[8,100]",
        "inner: reduce0 f32[8]",
        "for i0 < 8 (shared), i1 < 100 (reduced):",
        "  v0: f32 = arg0[i0, i1]",
        "  reduce0[i0] = maximum v0 from -inf",
        "for i0 < 8 (shared), i1 < 100:",
        "  v0: f32 = arg0[i0, i1]",
        "  v1: f32 = reduce0[i0]",
        "  v2: f32 = subtract(v0, v1)",
        "  subtract1[i0, i1] = v2",
    ]


def test_a_narrow_product_counts_words_and_names_its_unit():
    found = nests_of(lambda x: jnp.dot(x, x, preferred_element_type=np.int32), array(64, 64, dtype=np.int8))
    text = print_nests(found)
    assert "i2 < 16 (reduced)" in text and "s8 = arg0[i0, 4*i2 + 3]" in text and "s32 = vpdpbusd(" in text
    (nest,) = found.nests
    (reduction,) = nest.reductions
    wrong_unit = replace(reduction, values=[Product(*reduction.product.args, MULTIPLY_ADD["s32"])])
    with pytest.raises(HlowError, match="is given 4 of s8"):
        verify_nests(replace(found, nests=[replace(nest, reductions=[wrong_unit])]))


def stored(found, **changes):
    first, last = found.nests
    return [first, replace(last, stores=[last.stores[0]._replace(**changes)])]


def beyond_the_end(found):
    row, column = found.nests[1].stores[0].indices
    return stored(found, value=Load(found.operands[0], (row, column + 1), tests=()))


FAULTS = {
    "reduce0 is read before it is written": lambda found: found.nests[::-1],
    "no nest writes the result subtract1": lambda found: found.nests[:1],
    "nest 1: arg0 is an operand": lambda found: stored(found, array=found.operands[0]),
    "it has no loop over j": lambda found: stored(found, indices=(ix.of(Var(8, "j")), ix.constant(0))),
    "subtract1 has 1 indices": lambda found: stored(found, indices=(ix.constant(0),)),
    "subtract1 is given s32": lambda found: stored(found, value=Constant(0, dtypes.S32)),
    "an index of arg0 may be out of bounds": beyond_the_end,
    "its shared axes differ": lambda found: [found.nests[0], replace(found.nests[1], tiled=())],
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_the_verifier_names_the_fault(complaint):
    found = nests_of(centred, array(8, 100))
    with pytest.raises(HlowError, match=re.escape(complaint)):
        verify_nests(replace(found, nests=FAULTS[complaint](found)))
