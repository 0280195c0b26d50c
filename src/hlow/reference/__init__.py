"""A plain NumPy evaluator of HLO: the oracle, the constant folder and `target="reference"`."""

from typing import TYPE_CHECKING

from hlow.lazy import lazy_names

if TYPE_CHECKING:
    from hlow.reference.evaluator import evaluate as evaluate
    from hlow.reference.evaluator import evaluate_node as evaluate_node
    from hlow.reference.values import Value as Value
else:  # The runtime needs only `values`, and loading a program should not wait for the rest.
    __all__, __getattr__, __dir__ = lazy_names(
        __name__,
        {"hlow.reference.evaluator": ["evaluate", "evaluate_node"], "hlow.reference.values": ["Value"]},
    )
