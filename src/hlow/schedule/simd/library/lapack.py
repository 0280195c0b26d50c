"""Chooses between calling LAPACK and a kernel of our own, and shares the work among threads."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto

from hlow.hlo.ir import Node
from hlow.hlo.lapack import LETTERS, full_name
from hlow.hlo.shapes import ceil_div
from hlow.schedule.base import Schedule, SelfContained, Tasks, Workspace
from hlow.schedule.library.lapack import Problem, read_problem
from hlow.target.machine import PARALLEL_CYCLES, Machine

# Until a triangle outgrows the cache, our own Cholesky and solve match or beat OpenBLAS on one thread.
_LARGEST_OWN_TRIANGLE_BYTES = 16 << 20
# Below this much work, threads that share one factorisation spend their time waiting for each other.
_SHARED_CHOLESKY_CYCLES = 100_000
# A Cholesky panel's last steps wait for the panel before it, so only about one in this many runs at a time.
_PANELS_FOR_EACH_CORE = 6
# Up to this many, the widest panels are quickest however few they are.
_FEW_CORES = 4
# Up to this order, calling LAPACK would take longer than the work.
_LARGEST_OWN_LU = 32

_CALL_CYCLES = 500
# An item of this much work is worth OpenBLAS's own threads.
_LARGE_ITEM_CYCLES = 10_000_000
# OpenBLAS keeps a fixed number of buffers for the threads that are inside it at once.
_MOST_CALLERS = 32
_ALIGNMENT = 64


@dataclass(frozen=True)
class SolvePanel:
    """Vectors that are substituted together, one in each lane. A register tile is `tile_rows` of its rows."""

    lanes: int
    vectors: int  # in a row
    tile_rows: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, order: int) -> float:
        return order * (order * self.vectors / 4 + 4 * self.width + 30)


@dataclass(frozen=True)
class TriangularSolve(SelfContained):
    problem: Problem = field(compare=False)
    tasks: Tasks  # a piece is a panel of one item
    panel: SolvePanel


@dataclass(frozen=True)
class Cholesky(SelfContained):
    problem: Problem = field(compare=False)
    tasks: Tasks  # a piece is an item, or if pipelined one of its panels
    panel: SolvePanel
    is_pipelined: bool = False


@dataclass(frozen=True)
class SmallLu(SelfContained):
    problem: Problem = field(compare=False)
    tasks: Tasks  # a piece is an item
    lanes: int  # a row is one vector


class Threads(Enum):
    """OpenBLAS's own threads spin long after each job and so slow down ours. Only large matrices get them."""

    ONE = auto()
    OURS = auto()
    OPENBLAS = auto()


@dataclass(frozen=True)
class LapackCall(Schedule):
    """LAPACK finds each array in the kernel's own buffers where it can, or else in private memory.

    That is scratch on our threads, and otherwise the workspace.
    """

    problem: Problem = field(compare=False)
    routine: str
    arguments: str  # as in `hlo.lapack`
    threads: Threads
    tasks: Tasks  # a piece is a share of the batch
    private_offsets: Mapping[str, int]
    private_bytes: int


def schedule_lapack(node: Node, machine: Machine) -> Schedule:
    problem = read_problem(node)
    facts, name = problem.facts, problem.routine.name
    is_empty = problem.batch * facts.m * facts.n == 0
    if is_empty or problem.dtype.is_complex:
        return _call(problem)
    if name == "getrf" and 1 < facts.n == facts.m <= _LARGEST_OWN_LU:
        tasks = Tasks.sharing(problem.batch, 8 * facts.n**2)
        return SmallLu(problem, tasks, lanes=1 << (facts.n - 1).bit_length(), may_overwrite={0: (0,)})
    if name in ("potrf", "trsm") and problem.arrays["a"].nbytes <= _LARGEST_OWN_TRIANGLE_BYTES:
        return _cholesky(problem, machine) if name == "potrf" else _solve(problem, machine)
    return _call(problem)


def _panel(problem: Problem, machine: Machine, wanted_width: int) -> SolvePanel:
    """The sums of a tile three vectors wide take three quarters of the registers."""
    lanes = machine.lanes(problem.dtype.itemsize)
    vectors = min(ceil_div(wanted_width, lanes), 3)
    return SolvePanel(lanes, vectors, tile_rows=8 if machine.vector_registers >= 32 else 4)


def _for_cores(panel: SolvePanel, cores: int, has_enough: bool) -> SolvePanel:
    """Narrower panels are more, and each sum keeps its order. One vector would wait for its loads."""
    return panel if has_enough or cores <= _FEW_CORES else replace(panel, vectors=min(panel.vectors, 2))


def _solve(problem: Problem, machine: Machine) -> Schedule:
    facts = problem.facts
    is_left = facts.side == "L"
    vectors = facts.n if is_left else facts.m
    strides_across_rows = (facts.trans_x != "N") == is_left
    outgrows_l2 = problem.arrays["a"].nbytes > 4 * machine.l2_bytes
    if vectors == 1 and strides_across_rows and outgrows_l2:
        return _call(problem)  # BLAS's trsv reads the triangle along its rows.
    panel = _panel(problem, machine, vectors)

    def rounds_of_vectors(count: int) -> int:
        return count * ceil_div(problem.batch * ceil_div(vectors, count * panel.lanes), machine.cores)

    panel = _for_cores(panel, machine.cores, rounds_of_vectors(panel.vectors) <= rounds_of_vectors(2))
    pieces = problem.batch * ceil_div(vectors, panel.width)
    return TriangularSolve(problem, Tasks(pieces, pieces * panel.cycles(facts.k)), panel, updates={0: 1})


def _cholesky(problem: Problem, machine: Machine) -> Cholesky:
    order, batch = problem.facts.n, problem.batch
    panel = _panel(problem, machine, order)
    panels = ceil_div(order, panel.width)
    item_cycles = panels * panel.cycles(order) / 3
    if item_cycles < _SHARED_CHOLESKY_CYCLES:
        return Cholesky(problem, Tasks(batch, batch * item_cycles), panel, updates={0: 0})
    # The count of tasks that have begun, then each item's count of finished rows.
    counters = Workspace("counters", 8 * (1 + batch))
    panel = _for_cores(panel, machine.cores, batch * panels >= _PANELS_FOR_EACH_CORE * machine.cores)
    tasks = Tasks(batch * ceil_div(order, panel.width), batch * item_cycles)
    return Cholesky(problem, tasks, panel, is_pipelined=True, updates={0: 0}, workspaces=(counters,))


def _call(problem: Problem) -> LapackCall:
    offsets: dict[str, int] = {}
    nbytes = 0
    for name, shape in problem.arrays.items():
        if _is_private(problem, name):
            offsets[name] = nbytes
            own_bytes = shape.nbytes // 2 if problem.is_packed(name) else shape.nbytes
            nbytes += (own_bytes // _ALIGNMENT + 1) * _ALIGNMENT

    updates: dict[int, int] = {}
    may_overwrite: dict[int, tuple[int]] = {}
    for name, operand in problem.operands.items():
        if name in problem.results and name in offsets:
            may_overwrite[problem.results[name]] = (operand,)
        elif name in problem.results and _fits_in_place(problem, name):
            updates[problem.results[name]] = operand

    threads = _threads(problem)
    if threads is Threads.OURS:
        tasks = Tasks(min(problem.batch, _MOST_CALLERS), problem.batch * _item_cycles(problem))
        workspaces: tuple[Workspace, ...] = (Workspace("thread count", 4),)
    else:
        tasks = Tasks(1, 0)
        workspaces = (Workspace("private", nbytes),) if nbytes else ()
    call = LapackCall(problem, *_routine(problem), threads, tasks, offsets, nbytes)
    return replace(call, updates=updates, may_overwrite=may_overwrite, workspaces=workspaces)


def _fits_in_place(problem: Problem, name: str) -> bool:
    """Only a square matrix can be transposed where it lies."""
    return not problem.is_transposed(name) or len(set(problem.arrays[name].dims)) == 1


def _is_private(problem: Problem, name: str) -> bool:
    if name in problem.results:
        return problem.is_delivered(name) and (problem.is_packed(name) or not _fits_in_place(problem, name))
    # LAPACK may write to any array, if only for a while; BLAS leaves its inputs alone.
    return not problem.routine.row_major


def _item_cycles(problem: Problem) -> float:
    facts = problem.facts
    products = facts.m * facts.n * (4 if problem.dtype.is_complex else 1)
    depth = facts.k if "a" in problem.arrays else 0
    iterations = 20 if problem.routine.not_finite else 1  # Only the routines that iterate have it.
    return _CALL_CYCLES + iterations * products * (10 + depth / 8)


def _threads(problem: Problem) -> Threads:
    item_cycles = _item_cycles(problem)
    if item_cycles >= _LARGE_ITEM_CYCLES:
        return Threads.OPENBLAS
    is_worth_sharing = problem.batch > 1 and problem.batch * item_cycles >= 4 * PARALLEL_CYCLES
    return Threads.OURS if is_worth_sharing else Threads.ONE


def _routine(problem: Problem) -> tuple[str, str]:
    """Its name and arguments. trsv solves for one vector without first packing the matrix, as trsm does."""
    facts, routine = problem.facts, problem.routine
    if routine.name == "trsm":
        vectors = facts.m if facts.side == "R" else facts.n
        # On the left it takes the opposite of the option, and a conjugate transpose has none.
        transpose = facts.trans_x if facts.side == "R" else {"N": "T", "T": "N"}.get(facts.trans_x)
        if vectors == 1 and transpose:
            return LETTERS[problem.dtype] + "trsv", f"~uplo {transpose} diag k a lda b unit_stride"
    return full_name(routine, problem.dtype), " ".join(filter(problem.applies, routine.arguments.split()))
