"""A module's data flow in Graphviz's language, with a box round each fusion, and as laid out by `dot`."""

from __future__ import annotations

import shutil
import subprocess
from collections.abc import Callable

from hlow.errors import HlowError
from hlow.hlo import ops
from hlow.hlo.ir import Computation, Module, Node
from hlow.passes.fusion.stages import is_scalar_constant

_MOST_NODES_OPENED = 400  # Beyond this, each fusion is drawn closed.
_MOST_NODES = 4000
_LAYOUT_SECONDS = 60
_NOT_NAMED = (ops.BROADCAST, ops.RESHAPE, ops.TUPLE, ops.GET_TUPLE_ELEMENT)
_COLOURS = {ops.PARAMETER: "#e8f0fe", ops.CONSTANT: "#f1f3f4", ops.FUSION: "#fff4d6"}


def _quoted(*lines: str) -> str:
    """Graphviz gives a meaning to backslashes, quotes and entities."""
    shown = ("".join(c if c.isprintable() else "?" for c in line[:60]) for line in lines)
    escaped = (x.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;") for x in shown)
    return '"' + "\\n".join(escaped) + '"'


def _drawn_computations(module: Module) -> list[Computation]:
    found = [module.entry]
    for computation in found:
        flow = [x for x in computation.nodes if x.op in (ops.WHILE, ops.CONDITIONAL, ops.CALL)]
        found += [
            callee for callee in dict.fromkeys(c for x in flow for c in x.called) if callee not in found
        ]
    return found


class _Graph:
    def __init__(self, module: Module, identify: Callable[[Node], str]) -> None:
        self.identify = identify
        self.lines: list[str] = []
        self.edges: dict[str, None] = {}
        self.places: dict[Node, str] = {}
        computations = _drawn_computations(module)
        nodes = [node for computation in computations for node in computation.nodes]
        if len(nodes) > _MOST_NODES:
            raise HlowError(f"the graph has {len(nodes):,} nodes, and at most {_MOST_NODES:,} are drawn")
        inner = sum(len(node.called[0].nodes) for node in nodes if node.op is ops.FUSION)
        self.is_open = len(nodes) + inner <= _MOST_NODES_OPENED
        for number, computation in enumerate(computations):
            if number:
                self.lines.append(
                    f"subgraph cluster_c{number} {{ label={_quoted(computation.name)} style=dashed"
                )
            for node in computation.nodes:
                self.add(node)
            self.lines += ["}"] * bool(number)
        for node in nodes:
            for callee in node.called if node.op is not ops.FUSION else ():
                if callee in computations and callee.root in self.places:
                    self.edges[f"{self.places[callee.root]} -> {self.places[node]} [style=dashed]"] = None

    def add(self, node: Node) -> None:
        if is_scalar_constant(node):
            return
        if node.op is ops.GET_TUPLE_ELEMENT and (source := node.operands[0]).op is ops.FUSION:
            root = source.called[0].root
            part = root.operands[node.attrs["index"]] if self.is_open and root.op is ops.TUPLE else source
            self.places[node] = self.places.get(part, self.places[source])
        elif node.op is ops.FUSION and self.is_open:
            self.open_fusion(node)
        elif node.op is not ops.PARAMETER or self.is_open:  # A large model's weights would hide the rest.
            self.box(node)

    def box(self, node: Node) -> None:
        place = self.places[node] = f"n{len(self.lines)}"
        title = node.name if node.op in (ops.PARAMETER, ops.FUSION) and node.name else node.op.name
        body = node.called[0].nodes if node.op is ops.FUSION else []
        work = dict.fromkeys(x.op.name for x in body if x.operands and x.op not in _NOT_NAMED)
        label = _quoted(title, *[" ".join(work)] * bool(work), str(node.shape))
        colour = _COLOURS.get(node.op, "white")
        identity = _quoted(self.identify(node) or place)
        self.lines.append(f'{place} [label={label} fillcolor="{colour}" id={identity}]')
        self.edges |= {f"{self.places[x]} -> {place}": None for x in node.operands if x in self.places}

    def open_fusion(self, fusion: Node) -> None:
        body, cluster = fusion.called[0], f"cluster_{len(self.lines)}"
        self.lines.append(
            f"subgraph {cluster} {{ label={_quoted(fusion.name)} "
            f"id={_quoted(self.identify(fusion) or cluster)} "
            f'style="rounded,filled" fillcolor="{_COLOURS[ops.FUSION]}" color="#d9a520"'
        )
        self.places |= {
            p: self.places[x] for p, x in zip(body.parameters, fusion.operands) if x in self.places
        }
        inner = [node for node in body.nodes[len(body.parameters) :] if node.op is not ops.TUPLE]
        for node in inner:
            self.add(node)
        drawn = [self.places[node] for node in inner if node in self.places]
        if not drawn:
            self.box(fusion)
        self.places.setdefault(fusion, self.places.get(body.root) or "".join(drawn[-1:]))
        self.lines.append("}")


def to_dot(module: Module, identify: Callable[[Node], str] = lambda node: "") -> str:
    """`identify` gives a node's id in the SVG."""
    graph = _Graph(module, identify)
    style = [
        'graph [fontname="Helvetica" fontsize=11 labeljust=l bgcolor=transparent]',
        "graph [ranksep=0.25 nodesep=0.2 nslimit=20]",
        'node [shape=box style="rounded,filled" fontname="Helvetica" fontsize=10 height=0.3 color="#80868b"]',
        'edge [color="#80868b" arrowsize=0.6]',
    ]
    return "\n".join(["digraph hlo {", *style, *graph.lines, *graph.edges, "}"])


def to_svg(dot: str) -> str:
    if not (program := shutil.which("dot")):
        raise HlowError("drawing the graph needs Graphviz, whose `dot` is not on the PATH")
    try:
        done = subprocess.run(
            [program, "-Tsvg"], input=dot.encode(), capture_output=True, timeout=_LAYOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise HlowError(f"Graphviz did not lay the graph out in {_LAYOUT_SECONDS} seconds") from None
    if b"<svg" not in done.stdout:
        raise HlowError(f"Graphviz failed: {done.stderr.decode(errors='replace').strip()[:200]}")
    return done.stdout[done.stdout.index(b"<svg") :].decode(errors="replace")
