"""How a block's threads share out its part of a nest: teams, vectors, unrolling and blocks of long chains."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from hlow.nests.index import Var, volume
from hlow.nests.ir import Nest
from hlow.schedule.chains import LONGEST_CHAIN, block_steps, needs_blocks
from hlow.schedule.simt.launch import computed_by, power_above, power_below
from hlow.schedule.simt.traits import EXCHANGE_SHARE, NestTraits
from hlow.target.gpu import Gpu

LEAST_STEPS = 4  # for each member of a team
_LINE_BYTES = 128  # neighbouring threads should read this much together
_FEWEST_TEAMS = 8  # side by side, so that their loads still fill a piece of memory
_UNROLLED_POINTS = 16
_UNROLLED_WORK = 256
_FAN_IN = 8  # of one round through shared memory


@dataclass(frozen=True)
class Chain:
    """A thread's steps over ordered points. Those of a `block`, and the `rest`, have totals of their own."""

    steps: int
    unrolled: int = 1
    block: Chain | None = None
    rest: Chain | None = None

    def __str__(self) -> str:
        if self.block:
            return f"{self.steps} in blocks of ({self.block})" + (f" and ({self.rest})" if self.rest else "")
        return f"{self.steps}, unrolled by {self.unrolled}" if self.unrolled > 1 else str(self.steps)


@dataclass(frozen=True)
class Team:
    """Threads that share the ordered points. They combine totals by shuffles, then through shared memory."""

    size: int
    spacing: int = 1  # between its threads; a power of two, like the size
    shuffles: int = 0
    fan_ins: tuple[int, ...] = ()  # of each round through shared memory


@dataclass(frozen=True, kw_only=True)
class ThreadMapping:
    """A team takes `lanes` parallel points, and each member `run` of their ordered points in a step."""

    computes: tuple[str, ...]
    lanes: int = 1
    run: int = 1
    team: Team = Team(1)
    steps: Chain = Chain(1)
    has_partial_step: bool = False  # after those, for some of the threads
    is_team_adjacent: bool = False  # or else neighbouring threads are in neighbouring teams
    are_rows_adjacent: bool = False  # Neighbouring teams take neighbouring rows, and not points of one row.
    nest: Nest = field(compare=False)
    # The nest's variables: those that count rows, the other parallel ones, and the ordered ones.
    rows: Sequence[Var] = field(compare=False)
    inner: Sequence[Var] = field(compare=False)
    ordered: Sequence[Var] = field(compare=False)


def map_threads(
    traits: NestTraits, rows: Sequence[Var], row_count: int, chunks: int, threads: int, gpu: Gpu
) -> ThreadMapping:
    """For a block that takes `row_count` points of `rows`, and one in `chunks` of their ordered points."""
    nest = traits.nest
    inner = [variable for variable in traits.parallel if variable not in rows]
    points = row_count * volume(inner)
    are_rows_adjacent = not inner or traits.parallel[-1] in rows
    if traits.is_team_adjacent:
        lanes = 1
        run, members = _along_ordered_points(traits, points, threads)
    else:
        run = 1
        adjacent = math.gcd(row_count, volume(rows)) if are_rows_adjacent else volume(inner)
        lanes, members = _along_parallel_points(traits, points, adjacent, threads, gpu)

    if nest.is_running and members > 1:  # The team meets in every step, so all take the last, partial one.
        chain = _chain(nest, math.ceil(traits.length / (members * run)), run, most_unrolled=1)
        left_over = 0
    else:
        whole_steps, left_over = divmod(traits.length // run, members * chunks)
        chain = _chain(nest, whole_steps, run, _most_unrolled(traits, lanes * run))
    return ThreadMapping(
        computes=computed_by(nest),
        lanes=lanes,
        run=run,
        team=_team(nest, members, 1 if traits.is_team_adjacent or members == 1 else threads // members, gpu),
        steps=chain,
        has_partial_step=left_over > 0,
        is_team_adjacent=traits.is_team_adjacent,
        are_rows_adjacent=are_rows_adjacent,
        nest=nest,
        rows=rows,
        inner=inner,
        ordered=traits.ordered,
    )


def _along_ordered_points(traits: NestTraits, points: int, threads: int) -> tuple[int, int]:
    """The run, and the size of a team of neighbours."""
    run = math.gcd(traits.lanes, traits.length)
    to_fill_block = threads // power_above(points)
    to_fill_line = _LINE_BYTES // (run * traits.itemsize)
    with_work = power_above(traits.length / run)
    return run, min(max(to_fill_block, to_fill_line), with_work, threads)


def _along_parallel_points(
    traits: NestTraits, points: int, adjacent: int, threads: int, gpu: Gpu
) -> tuple[int, int]:
    """The lanes, which must divide `adjacent`, and the size of a team."""
    largest_team = power_below(traits.length / LEAST_STEPS) if traits.has_team else 1
    # Vectors must not leave threads idle, nor make a team's exchanges outgrow their part of shared memory.
    teams = max(threads / largest_team, _FEWEST_TEAMS)
    lanes = min(traits.lanes, power_below(points / teams))
    if largest_team > 1:
        room = gpu.shared_bytes // EXCHANGE_SHARE
        lanes = min(lanes, power_below(room / (threads * traits.exchanged_bytes)))
    lanes = math.gcd(lanes, adjacent)
    to_fill_block = max(threads // power_above(points / lanes), 1)
    return lanes, min(largest_team, to_fill_block)


def _team(nest: Nest, size: int, spacing: int, gpu: Gpu) -> Team:
    can_shuffle = gpu.has_shuffles and all(x.dtype.bits <= 64 for r in nest.reductions for x in r.values)
    in_one_warp = min(size, max(gpu.warp // spacing, 1)) if can_shuffle else 1
    left, fan_ins = size // in_one_warp, []
    while left > 1:
        fan_ins.append(min(_FAN_IN, left))
        left //= fan_ins[-1]
    return Team(size, spacing, in_one_warp.bit_length() - 1, tuple(fan_ins))


def _most_unrolled(traits: NestTraits, points_in_a_step: int) -> int:
    """The loads of unrolled steps are in flight together. An update must see the step before it."""
    if any(store.array.is_updated for store in traits.nest.stores):
        return 1
    return max(min(_UNROLLED_POINTS, _UNROLLED_WORK // traits.work) // points_in_a_step, 1)


def _chain(nest: Nest, steps: int, run: int, most_unrolled: int) -> Chain:
    if steps * run > LONGEST_CHAIN and needs_blocks(nest):
        size = max(block_steps(steps * run) // run, 1)
        if size < steps:
            rest = _chain(nest, steps % size, run, most_unrolled) if steps % size else None
            return Chain(steps, block=_chain(nest, size, run, most_unrolled), rest=rest)
    return Chain(steps, unrolled=max(n for n in range(1, most_unrolled + 1) if max(steps, 1) % n == 0))
