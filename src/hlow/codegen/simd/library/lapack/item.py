"""Solves one item of a batch: brings its arrays into LAPACK's order, calls, and brings the results back."""

from __future__ import annotations

import numpy as np

from hlow.codegen.kernels import Task
from hlow.codegen.simd.library.lapack import calls, matrices
from hlow.hlo.lapack import LETTERS, PERTURBED_SOLVE, full_name
from hlow.kernel.ir import I32, POINTER, Value
from hlow.schedule.library.lapack import Problem

_OPPOSITE = {"L": {"uplo": "U", "side": "R"}, "U": {"uplo": "L"}, "R": {"side": "L"}}
# Result -> the option that is N when LAPACK leaves it unwritten.
_WRITTEN_UNLESS = {"u": "mode", "vt": "mode", "vs": "mode", "left": "compute_left", "right": "compute_right"}
_ALIGNMENT = 64


class Placement:
    """Where LAPACK finds each array: in the kernel's own buffers where it can, or else in private memory."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.offsets: dict[str, int] = {}  # into the private memory
        self.private_bytes = 0
        self.updates: dict[int, int] = {}
        self.may_overwrite: dict[int, list[int]] = {}
        for name, shape in problem.arrays.items():
            private = self._is_private(name)
            if private:
                self.offsets[name] = self.private_bytes
                nbytes = shape.nbytes // 2 if self.is_packed(name) else shape.nbytes
                self.private_bytes += (nbytes // _ALIGNMENT + 1) * _ALIGNMENT
            if name in problem.operands and name in problem.results:
                operand, result = problem.operands[name], problem.results[name]
                if private:
                    self.may_overwrite[result] = [operand]
                elif self.fits_in_place(name):
                    self.updates[result] = operand

    def is_transposed(self, name: str) -> bool:
        dims = self.problem.arrays[name].dims
        return len(dims) == 2 and min(dims) > 1 and not self.problem.routine.row_major

    def fits_in_place(self, name: str) -> bool:
        return not self.is_transposed(name) or len(set(self.problem.arrays[name].dims)) == 1

    def is_packed(self, name: str) -> bool:
        """Real geev packs complex vectors into a real matrix."""
        return self.problem.arrays[name].dtype.is_complex and not self.problem.dtype.is_complex

    def is_delivered(self, name: str) -> bool:
        """Whether the result holds something afterwards."""
        if name in _WRITTEN_UNLESS:
            return getattr(self.problem.facts, _WRITTEN_UNLESS[name]) != "N"
        return name != "a" or not self.problem.routine.destroys_a

    def _is_private(self, name: str) -> bool:
        if name in self.problem.results:
            return self.is_delivered(name) and (self.is_packed(name) or not self.fits_in_place(name))
        # LAPACK may write to any array, if only for a while; BLAS leaves its inputs alone.
        return not self.problem.routine.row_major


class Item:
    def __init__(self, task: Task, placement: Placement, index: Value, private: Value) -> None:
        self.task = task
        self.placement = placement
        self.problem = problem = placement.problem

        def of_item(name: str, batch: Value) -> Value:
            return task.offset(batch, index * problem.arrays[name].nbytes)

        self.operands = {name: of_item(name, task.operand(n)) for name, n in problem.operands.items()}
        self.results = {name: of_item(name, task.result(n)) for name, n in problem.results.items()}
        staged = {name: task.offset(private, offset) for name, offset in placement.offsets.items()}
        self.arrays = self.operands | self.results | staged

    def solve(self) -> None:
        task, problem = self.task, self.problem
        for name in problem.operands:
            self._bring_in(name)
        if not problem.routine.not_finite:
            self._compute()
            return
        triangle = getattr(problem.facts, "uplo", None)
        with task.if_(matrices.is_finite(task, self.arrays["a"], problem.arrays["a"], triangle)):
            self._compute()
        with task.else_():
            for name in filter(self.placement.is_delivered, problem.results):
                shape = problem.arrays[name]
                matrices.fill(task, self.results[name], shape, 0 if shape.dtype.is_integer else np.nan)
            task.store(task.constant(problem.routine.not_finite, I32), self.results["info"])

    def _compute(self) -> None:
        problem, routine = self.problem, self.problem.routine
        if routine is PERTURBED_SOLVE:
            self._call(LETTERS[problem.dtype] + "gttrf", "m dl+1 d du du2 pivots info")
            self._perturb_pivots()
        if routine.name == "trsm" and (arguments := self._one_vector_arguments()):
            self._call(LETTERS[problem.dtype] + "trsv", arguments)
        else:
            self._call(full_name(routine, problem.dtype), routine.arguments)
        for name in filter(self.placement.is_delivered, problem.results):
            self._bring_out(name)

    def _bring_in(self, name: str) -> None:
        placement, shape, target = self.placement, self.problem.arrays[name], self.arrays[name]
        in_place = self.problem.operands[name] in placement.updates.values()
        if placement.is_transposed(name):
            source = target if in_place else self.operands[name]
            matrices.transpose(self.task, target, source, shape.dtype, *shape.dims)
        elif name in placement.offsets:
            self.task.copy(target, self.operands[name], shape.nbytes)

    def _bring_out(self, name: str) -> None:
        shape, source, target = self.problem.arrays[name], self.arrays[name], self.results[name]
        if self.placement.is_packed(name):
            part = matrices.part_type(shape.dtype)
            matrices.unpack_eigenvectors(self.task, target, source, self.arrays["wi"], part, shape.dims[0])
        elif self.placement.is_transposed(name):
            matrices.transpose(self.task, target, source, shape.dtype, *reversed(shape.dims))

    def _call(self, name: str, arguments: str) -> None:
        calls.call(self.task, name, map(self._argument, filter(self.problem.applies, arguments.split())))

    def _argument(self, word: str) -> calls.Argument:
        problem, facts = self.problem, vars(self.problem.facts)
        if word in self.arrays:
            return self.arrays[word]
        if word in facts:
            return facts[word]
        if word.startswith("ld"):
            return max(problem.arrays[word[2:]].dims[problem.routine.row_major], 1)
        if word.startswith("~"):
            return _OPPOSITE[facts[word[1:]]][word[1:]]
        if word.endswith("+1"):
            return self.task.offset(self.arrays[word[:-2]], problem.dtype.itemsize)
        others: dict[str, calls.Argument] = {
            "one": problem.dtype.numpy.type(1),
            "unit_stride": 1,
            "null": self.task.constant(0, POINTER),
        }
        return word if word.isupper() else others[word]

    def _one_vector_arguments(self) -> str | None:
        """For trsv, which solves for a single vector without first packing the matrix as trsm does."""
        facts = self.problem.facts
        if facts.side == "R":
            trans = facts.trans_x if facts.m == 1 else None
        else:
            trans = {"N": "T", "T": "N"}.get(facts.trans_x) if facts.n == 1 else None
        return trans and f"~uplo {trans} diag k a lda b unit_stride"

    def _perturb_pivots(self) -> None:
        """A pivot so small that dividing b by it would overflow becomes one rounding error of U."""
        task, dtype, facts = self.task, self.problem.dtype, self.problem.facts
        limits, diagonal = np.finfo(dtype.numpy), self.arrays["d"]

        def largest(name: str, size: int) -> Value:
            return matrices.largest_part(task, self.arrays[name], dtype, size)

        least = task.op("fmax", largest("b", facts.m * facts.n), 1) * float(limits.tiny)
        scale = task.op("fmax", largest("d", facts.m), largest("du", max(facts.m - 1, 0)))
        replacement = task.op("fmax", scale * float(limits.eps), least)
        with task.loop(0, facts.m) as row:
            pivot = task.offset(diagonal, row * dtype.itemsize)
            real = task.load(least.type, pivot)
            with task.if_((matrices.largest_part(task, pivot, dtype, 1) < least) & real.eq(real)):
                task.store(task.op("copysign", replacement, real), pivot)
