"""Seeded programs with collectives, as text, each with a NumPy function over all the ranks at once.

Every value is an s32[R,C]. Wrapping arithmetic is exact in any order, so results must be equal.
"""

import itertools

import numpy as np

ROWS = 12  # which 2, 3, 4 and 6 devices divide


def show(groups):
    return str([list(map(int, group)) for group in groups]).replace("[", "{").replace("]", "}")


def by_group(groups, x, function):
    """function(a group's stack) gives the stack of its results."""
    results = {rank: y for group in groups for rank, y in zip(group, function(x[list(group)]))}
    return np.stack([results[rank] for rank in range(len(x))])


def all_reduce(groups, x, ufunc=np.add):
    return by_group(groups, x, lambda s: [ufunc.reduce(s, dtype=s.dtype)] * len(s))


def all_gather(groups, x, axis):
    return by_group(groups, x, lambda s: [np.concatenate(s, axis)] * len(s))


def reduce_scatter(groups, x, axis, ufunc=np.add):
    return by_group(groups, x, lambda s: np.split(ufunc.reduce(s, dtype=s.dtype), len(s), axis))


def all_to_all(groups, x, axis):
    def swap(stack):
        return [np.concatenate(parts, axis) for parts in zip(*(np.split(y, len(stack), axis) for y in stack))]

    return by_group(groups, x, swap)


def permute(pairs, x):
    result = np.zeros_like(x)
    for source, target in pairs:
        result[target] = x[source]
    return result


class RandomProgram:
    """`run` takes and gives three arrays, as the program does, but with a first axis for the ranks."""

    def __init__(self, seed):
        self.rng = rng = np.random.default_rng(seed)
        self.devices = int(rng.choice([2, 3, 4, 6]))
        self.dims = ROWS, int(rng.choice([12, 36, 1200]))
        self.shape = f"s32[{self.dims[0]},{self.dims[1]}]"
        self.state = f"({self.shape}, {self.shape}, {self.shape})"
        self.names = (f"v{n}" for n in itertools.count())
        self.callees = [
            f"{op} {{ a = s32[] parameter(0)\n b = s32[] parameter(1)\n ROOT c = s32[] {op}(a, b) }}"
            for op in ("add", "maximum")
        ]
        lines = [f"p{n} = {self.shape} parameter({n})" for n in range(3)]
        results, self.run = self.block(lines, ["p0", "p1", "p2"], depth=0)
        lines.append(f"ROOT out = {self.state} tuple({', '.join(results)})")
        entry = "ENTRY main {\n" + "\n".join(lines) + "\n}"
        self.text = "\n".join([f"HloModule random, replica_count={self.devices}", *self.callees, entry])

    def arguments(self):
        return list(self.rng.integers(-99, 99, (3, self.devices, *self.dims), np.int32))

    def block(self, lines, inputs, depth):
        names, steps = list(inputs), []
        kinds = [self.arithmetic, self.update, self.reduction, self.parts, self.swap, self.shift]
        kinds += [self.loop, self.branch] * (depth < 2)
        for _ in range(self.rng.integers(2, 9 - 2 * depth)):
            chosen = self.rng.integers(0, len(names), 3)
            made, function = self.rng.choice(kinds)(lines, [names[n] for n in chosen], depth)
            names += made
            steps.append((chosen, function))
        kept = [len(names) - 1, *self.rng.integers(0, len(names), 2)]

        def run(*values):
            values = list(values)
            for chosen, function in steps:
                values += function(*(values[n] for n in chosen))
            return [values[n] for n in kept]

        return [names[n] for n in kept], run

    def add(self, lines, text, shape=None):
        lines.append(f"{(name := next(self.names))} = {shape or self.shape} {text}")
        return name

    def groups(self):
        size = self.rng.choice([n for n in range(2, self.devices + 1) if self.devices % n == 0])
        return self.rng.permutation(self.devices).reshape(-1, size).tolist()

    def own(self, lines, table):
        table = self.add(lines, f"constant({show([table])[1:-1]})", f"s32[{self.devices}]")
        entry = self.add(
            lines, f"dynamic-slice({table}, u32[] replica-id()), dynamic_slice_sizes={{1}}", "s32[1]"
        )
        return self.add(lines, f"reshape({entry})", "s32[]")

    def arithmetic(self, lines, x, depth):
        name = self.add(lines, f"subtract({self.shape} multiply({x[0]}, {x[1]}), {x[2]})")
        return [name], lambda a, b, c: [a * b - c]

    def update(self, lines, x, depth):
        """It would like to overwrite an array that may be on its way to another device."""
        row = self.add(lines, f"slice({x[1]}), slice={{[0:1], [0:{self.dims[1]}]}}", f"s32[1,{self.dims[1]}]")
        places = self.rng.integers(0, ROWS, self.devices)
        name = self.add(
            lines, f"dynamic-update-slice({x[0]}, {row}, {self.own(lines, places)}, s32[] constant(0))"
        )

        def function(a, b, c):
            a = a.copy()
            a[range(self.devices), places] = b[:, 0]
            return [a]

        return [name], function

    def reduction(self, lines, x, depth):
        groups, op = self.groups(), self.rng.choice(["add", "maximum"])
        if self.rng.random() < 0.3:
            groups = np.split(self.rng.permutation(self.devices), [1])
        name = self.add(lines, f"all-reduce({x[0]}), replica_groups={show(groups)}, to_apply={op}")
        return [name], lambda a, b, c: [all_reduce(groups, a, getattr(np, op))]

    def parts(self, lines, x, depth):
        """Each device gets a part of a sum, in one of two ways, and they are gathered in another order."""
        groups, axis = self.groups(), int(self.rng.integers(2))
        count, stated = len(groups[0]), f"replica_groups={show(groups)}, to_apply=add"
        dims = [size // count if d == axis else size for d, size in enumerate(self.dims)]
        sizes, order = f"{dims[0]},{dims[1]}", np.arange(count)
        if self.rng.random() < 0.4:
            text = f"reduce-scatter({x[0]}), dimensions={{{axis}}}, {stated}"
        else:
            order = self.rng.permutation(count) if self.rng.random() < 0.3 else order
            places = by_group(groups, np.arange(self.devices), lambda _: order * dims[axis])
            starts = ", ".join(
                self.own(lines, places) if d == axis else "s32[] constant(0)" for d in range(2)
            )
            total = self.add(lines, f"all-reduce({x[0]}), {stated}")
            text = f"dynamic-slice({total}, {starts}), dynamic_slice_sizes={{{sizes}}}"
        part, others = self.add(lines, text, f"s32[{sizes}]"), [group[::-1] for group in groups]
        name = self.add(lines, f"all-gather({part}), dimensions={{{axis}}}, replica_groups={show(others)}")

        def function(a, b, c):
            return [
                all_gather(
                    others, by_group(groups, reduce_scatter(groups, a, axis), lambda s: s[order]), axis
                )
            ]

        return [name], function

    def swap(self, lines, x, depth):
        groups, axis = self.groups(), int(self.rng.integers(2))
        name = self.add(lines, f"all-to-all({x[0]}), dimensions={{{axis}}}, replica_groups={show(groups)}")
        return [name], lambda a, b, c: [all_to_all(groups, a, axis)]

    def shift(self, lines, x, depth):
        pairs = list(enumerate(self.rng.permutation(self.devices)))[self.rng.integers(2) :]
        name = self.add(lines, f"collective-permute({x[0]}), source_target_pairs={show(pairs)}")
        return [name], lambda a, b, c: [permute(pairs, a)]

    def callee(self, shape, depth, counted=False):
        lines = [f"t = {shape} parameter(0)"]
        inputs = [self.add(lines, f"get-tuple-element(t), index={n}") for n in range(3)]
        results, run = self.block(lines, inputs, depth + 1)
        if counted:
            count = self.add(lines, "get-tuple-element(t), index=3", "s32[]")
            results.append(self.add(lines, f"add({count}, s32[] constant(1))", "s32[]"))
        lines.append(f"ROOT out = {shape} tuple({', '.join(results)})")
        self.callees.append(f"{(name := next(self.names))} {{\n" + "\n".join(lines) + "\n}")
        return name, run

    def unpacked(self, lines, text, shape):
        whole = self.add(lines, text, shape)
        return [self.add(lines, f"get-tuple-element({whole}), index={n}") for n in range(3)]

    def loop(self, lines, x, depth):
        shape, trips, test = f"{self.state[:-1]}, s32[])", self.rng.choice([0, 1, 2, 9]), next(self.names)
        body, run = self.callee(shape, depth, counted=True)
        self.callees.append(
            f"{test} {{ t = {shape} parameter(0)\n n = s32[] get-tuple-element(t), index=3\n"
            f"ROOT c = pred[] compare(n, s32[] constant({trips})), direction=LT }}"
        )
        start = self.add(lines, f"tuple({', '.join(x)}, s32[] constant(0))", shape)

        def function(*values):
            for _ in range(trips):
                values = run(*values)
            return list(values)

        return self.unpacked(lines, f"while({start}), condition={test}, body={body}", shape), function

    def branch(self, lines, x, depth):
        """All devices agree on it, through a collective."""
        (first, run_first), (second, run_second) = (self.callee(self.state, depth) for _ in range(2))
        corner = self.add(lines, f"slice({x[0]}), slice={{[0:1], [0:1]}}", "s32[1,1]")
        total = self.add(lines, f"all-reduce(s32[] reshape({corner})), to_apply=add", "s32[]")
        chosen = self.add(lines, f"and({total}, s32[] constant(1))", "s32[]")
        both = self.add(lines, f"tuple({', '.join(x)})", self.state)
        text = f"conditional({chosen}, {both}, {both}), branch_computations={{{first}, {second}}}"

        def function(*values):
            return (run_second if values[0][:, 0, 0].sum() & 1 else run_first)(*values)

        return self.unpacked(lines, text, self.state), function
