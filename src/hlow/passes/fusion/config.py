"""What a fusion's `backend_config` says. It is JSON, so that XLA can still read the module.

"stages" lists the stages in running order, each as its position in the body and its own axis along each of
the shared axes: [[position, [axis, ...]], ...]. Tuning adds "tiles", the sizes that it found fastest.
"sizes" spells out where loops and arrays end at run time, which tells apart fusions that differ in that.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hlow.hlo.ir import Computation, Node


class FusionConfig(NamedTuple):
    stages: Mapping[Node, Sequence[int]]
    tiles: Sequence[int] = ()

    @staticmethod
    def of(fusion: Node) -> FusionConfig:
        nodes, fields = fusion.attrs["to_apply"].nodes, json.loads(fusion.attrs["backend_config"])
        return FusionConfig(
            {nodes[position]: axes for position, axes in fields["stages"]}, fields.get("tiles", ())
        )

    def text(self, body: Computation) -> str:
        position = {node: n for n, node in enumerate(body.nodes)}
        stages = [[position[node], axes] for node, axes in self.stages.items()]
        ends = [(position[x], x.attrs.get("loop_limits")) for x in self.stages if "loop_limits" in x.attrs]
        live = [(position[x], x.attrs["live_elements"]) for x in body.nodes if "live_elements" in x.attrs]
        fields = {"stages": stages, "tiles": self.tiles, "sizes": [*map(str, ends + live)]}
        return json.dumps({key: value for key, value in fields.items() if value})


def with_tiles(fusion: Node, tiles: Sequence[int]) -> Node:
    config = FusionConfig.of(fusion)._replace(tiles=tiles)
    return fusion.with_attrs(backend_config=config.text(fusion.attrs["to_apply"]))
