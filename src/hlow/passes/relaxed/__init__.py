"""The rewrites that may change a value, which run only with `relaxed`. docs/numerics.md bounds their errors.

Each looks at one dot or convolution, and makes an `Offer`. The quickest is taken, if it clearly gains.
"""

from __future__ import annotations

from hlow.hlo import dtypes
from hlow.hlo.ir import Module, Node
from hlow.hlo.rewrite import rewrite_module
from hlow.passes.layout.matmuls import as_matmul
from hlow.passes.relaxed import bf16_products, rounded_activations, uses, winograd
from hlow.passes.relaxed.offers import product_cycles
from hlow.target.machine import Machine

_REWRITES = (bf16_products.offer, rounded_activations.offer, winograd.offer)
_LEAST_GAIN = 1.2  # The costs are rough, and accuracy is not given up for less.


def relax(module: Module, machine: Machine) -> Module:
    def rule(node: Node) -> Node | None:
        # The readers give a dot with an algorithm the highest precision too.
        if not as_matmul(node) or node.dtype is not dtypes.F32 or "highest" in node.attrs["precision"]:
            return None
        offers = [offer for rewrite in _REWRITES if (offer := rewrite(node, machine))]
        best = min(offers, key=lambda offer: offer.cycles, default=None)
        if not best or best.cycles * _LEAST_GAIN > product_cycles(node, machine):
            return None
        uses.report(node, best.rewrite)
        return best.make()

    return rewrite_module(module, rule)
