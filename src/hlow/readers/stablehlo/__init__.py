"""StableHLO and MHLO text, pretty or generic: `syntax` parses it, and `translate` makes HLO of that."""

from hlow.readers.stablehlo import (  # noqa: F401  (importing them fills the table of handlers)
    array_ops,
    call_ops,
    chlo_ops,
    collective_ops,
    dynamic_ops,
    index_ops,
    region_ops,
    shape_ops,
)
from hlow.readers.stablehlo.module import read_stablehlo

__all__ = ["read_stablehlo"]
