"""Wraps each group of stages in a fusion, whose body is ordinary HLO."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from hlow.hlo import build, ops
from hlow.hlo.attributes import Dims
from hlow.hlo.ir import Computation, Module, Node
from hlow.hlo.iteration import VIEWS
from hlow.hlo.rewrite import relinked, rewrite_nodes
from hlow.hlo.shapes import ArrayShape
from hlow.passes.fusion import unfused
from hlow.passes.fusion.config import FusionConfig
from hlow.passes.fusion.cost_model import Cone, CostModel, Group, Trial, Uses
from hlow.passes.fusion.grouping import group_stages
from hlow.passes.fusion.in_place import memory_of
from hlow.passes.fusion.limits import limit_loops
from hlow.passes.fusion.long_concatenations import write_in_runs
from hlow.passes.fusion.sharing import share_kernels
from hlow.passes.fusion.short_arrays import guard_short_arrays, partial_copy
from hlow.passes.fusion.simd_costs import SimdCosts
from hlow.passes.fusion.simt_costs import SimtCosts
from hlow.passes.fusion.stages import Stages, is_scalar_constant
from hlow.passes.fusion.sums_of_pads import join_pads
from hlow.target.gpu import Gpu
from hlow.target.machine import Machine


class _Body:
    """Copies a group's stages, and what they recompute, onto parameters."""

    def __init__(self, group: Group, found: Stages) -> None:
        self.group = group
        self.loaded = found.loaded
        self.inputs: dict[Node, Node] = {}
        self.copies: dict[Node, Node] = {}
        self.stages: dict[Node, Node] = {}
        # Given under a second shape too, a target would have to be copied before it changed.
        self._targets = {memory_of(target): target for stage in group for target in stage.targets}
        for stage in group:
            others = stage.node.operands[len(stage.targets) :]
            operands = [*map(self._input, stage.targets), *map(self._copy, others)]
            self.stages[stage.node] = stage.node.with_operands(operands)

    def _input(self, node: Node) -> Node:
        if node not in self.inputs:
            self.inputs[node] = build.parameter(len(self.inputs), node.shape)
            if (live := memory_of(node).attrs.get("live_elements")) is not None:
                self.inputs[node] = self.inputs[node].with_attrs(live_elements=live)
        return self.inputs[node]

    def _loaded(self, node: Node) -> Node:
        target = self._targets.get(memory_of(node), node)
        return self._input(node) if target is node else build.reshape(self._input(target), node.dims)

    def _copy(self, node: Node) -> Node:
        if node not in self.copies:
            is_own_element = node.op is ops.GET_TUPLE_ELEMENT and node.operands[0] in self.stages
            if node in self.loaded and not is_own_element:
                self.copies[node] = self.stages.get(node) or self._loaded(node)
            else:
                self.copies[node] = node.with_operands([self._copy(operand) for operand in node.operands])
        return self.copies[node]

    def fusion(self, kept: list[Node], operands: list[Node]) -> Node:
        """The fusion that gives the arrays of the stages in `kept`, in turn."""
        results = [part for node in kept for part in build.elements(self.stages[node])]
        body = Computation(
            "fused", list(self.inputs.values()), build.one_or_tuple(results), self.stages.values()
        )
        config = FusionConfig({self.stages[stage.node]: axes for stage, axes in self.group.items()}).text(
            body
        )
        fusion = build.make(ops.FUSION, *operands, to_apply=body, kind="kCustom", backend_config=config)
        heaviest = max(self.group, key=lambda stage: stage.work).node
        return build.labelled(fusion, f"{heaviest.op.name}_fusion", heaviest.metadata)


def _fuse(computation: Computation, costs: CostModel) -> Computation:
    found = Stages(computation, costs)
    log = unfused.Log() if unfused.listener.get() is not None else None
    order = group_stages(computation, found, costs, log.refusals if log else None)
    needed = set(found.exposed)
    for group in order:
        if isinstance(group, dict):
            own = {stage.node for stage in group}
            needed.update(node for stage in group for node, _ in stage.reads if node not in own)

    new: dict[Node, Node] = {}

    def outside(node: Node) -> Node:
        if node.op is ops.GET_TUPLE_ELEMENT and node not in new:
            new[node] = build.element(new[node.operands[0]], node.attrs["index"])
        return node if is_scalar_constant(node) else new[node]

    for item in order:
        if isinstance(item, Node):
            if log:
                log.add_group({item: item})
            if item.op is ops.GET_TUPLE_ELEMENT:
                new[item] = outside(item)
            elif item.op is ops.PACK:  # Its operand is in memory now, which was all that it asked.
                new[item] = outside(item.operands[0])
            else:
                new[item] = item.with_operands([outside(x) for x in item.operands])
            continue
        body = _Body(item, found)
        if log:
            log.add_group(body.stages)
        kept = [stage.node for stage in item if stage.node in needed or stage.targets]
        parts = iter(build.elements(body.fusion(kept, [outside(node) for node in body.inputs])))
        for node in kept:
            new[node] = (
                build.tuple_([next(parts) for _ in build.elements(node)]) if node.is_tuple else next(parts)
            )
    if log:
        log.report(found)
    parameters = [new.get(parameter, parameter) for parameter in computation.parameters]
    return Computation(
        computation.name, parameters, outside(computation.root), [new[x] for x in computation.effects]
    )


def copying_fusion(shape: ArrayShape, needed: Dims) -> Node:
    """Copies an array of a padded module as far as these `Size`s."""
    x = build.parameter(0, shape)
    body = Computation("copy", [x], partial_copy(x, needed))
    config = FusionConfig({body.root: [axis for axis, size in enumerate(shape.dims) if size != 1]}).text(body)
    fusion = build.make(ops.FUSION, x, to_apply=body, kind="kCustom", backend_config=config)
    return build.labelled(fusion, "copy", None)


def _transpose_first(node: Node) -> Node | None:
    """pack(x) -> pack(transpose(x)), so that the moving can be fused with what makes x."""
    return build.pack(build.transpose(node.operands[0], node.attrs["dimensions"]), range(node.rank))


def fuse(module: Module, machine: Machine) -> Module:
    return _fuse_module(module, SimdCosts(machine), machine, shortens=not module.varying)


def fuse_without_new_ops(module: Module, machine: Machine) -> Module:
    """For a back end that has been asked which ops and types it takes: shortening would bring others."""
    return _fuse_module(module, SimdCosts(machine), machine)


def fuse_for_grid(module: Module, gpu: Gpu) -> Module:
    return _fuse_module(module, SimtCosts(gpu), gpu)


class _NothingPays(SimdCosts):
    def reason_to_store(self, node: Node, cone: Cone, uses: Uses) -> str | None:
        return super().reason_to_store(node, cone, uses) if node.op in VIEWS else "fusion is disabled"

    def reason_to_keep_apart(self, trial: Trial) -> str | None:
        return "fusion is disabled"


def fuse_only_views(module: Module, machine: Machine) -> Module:
    """Stands in for `fuse` when that is disabled, since a kernel is always made from a fusion."""
    return _fuse_module(module, _NothingPays(machine), machine)


def _fuse_module(module: Module, costs: CostModel, machine: Machine, shortens: bool = False) -> Module:
    """Fuses the entry and what its control flow runs. Combiners stay as they are.

    With `shortens`, what a long Python loop unrolled gets little code. That takes cheap launches, and
    static sizes.
    """

    def fuse_own_nodes(computation: Computation) -> Computation:
        ready = rewrite_nodes(computation, _transpose_first, only=(ops.PACK,))
        if module.varying:
            ready = limit_loops(ready, machine)
            ready = guard_short_arrays(ready, module.varying) if computation is module.entry else ready
        if shortens:
            return share_kernels(_fuse(write_in_runs(join_pads(ready)), costs), computation is module.entry)
        return _fuse(ready, costs)

    return replace(module, entry=_through_control(module.entry, fuse_own_nodes, {}))


def _through_control(
    computation: Computation,
    change: Callable[[Computation], Computation],
    done: dict[Computation, Computation],
) -> Computation:
    """Changes the computation, and then each that its loops and branches run."""

    def with_changed_callees(node: Node) -> Node | None:
        return relinked(node, {callee: _through_control(callee, change, done) for callee in node.called})

    if computation not in done:
        control = ops.WHILE, ops.CONDITIONAL
        done[computation] = rewrite_nodes(change(computation), with_changed_callees, only=control)
    return done[computation]
