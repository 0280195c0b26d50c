"""The contract between the compiler and a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from hlow.backends.artifact import Artifact
from hlow.errors import HlowError
from hlow.hlo.ir import Implicit, Module, Node
from hlow.hlo.shapes import ArrayShape, leaf_paths, leaves
from hlow.target.machine import Machine
from hlow.target.names import Target

if TYPE_CHECKING:
    from hlow.passes.pipeline import Pass

# Gets a stage's name and a function that makes the stage, which it calls at once or never.
# The `str` of what that makes is the stage's text.
Observer = Callable[[str, Callable[[], object]], None]

# From one call's seed to the next: 2^64 over the golden ratio, so that the runs of nearby seeds never meet.
SEED_STEP = 0x9E3779B97F4A7C15

_ALWAYS_TAKEN = ("parameter", "constant", "tuple", "get-tuple-element", "after-all")


class Signature(NamedTuple):
    """The arrays that a program takes and gives, with tuples flattened depth first."""

    name: str
    parameter_names: tuple[str, ...]
    parameters: tuple[ArrayShape, ...]
    results: tuple[ArrayShape, ...]

    @staticmethod
    def of(module: Module) -> Signature:
        nodes = module.entry.parameters
        names = [
            node.name + "".join(f"[{n}]" for n in path) for node in nodes for path in leaf_paths(node.shape)
        ]
        shapes = [leaf for node in nodes for leaf in leaves(node.shape)]
        return Signature(module.name, tuple(names), tuple(shapes), tuple(leaves(module.entry.root.shape)))

    def describe(self, number: int) -> str:
        name = self.parameter_names[number]
        return f"parameter {number}" + (f" ({name})" if name else "")


def as_called(signature: Signature, implicit: Implicit) -> Signature:
    """Without the parameter and the result that compiling has added."""
    name, names, parameters, results = signature
    count = len(parameters) - implicit.takes_seed
    return Signature(
        name, names[:count], parameters[:count], results[: len(results) - bool(implicit.complaints)]
    )


class Store:
    """Keeps artifacts for later processes, or like this one keeps nothing."""

    def find(self, key: str) -> Artifact | None:
        return None

    def keep(self, key: str, artifact: Artifact) -> None:
        pass


@dataclass(frozen=True)
class Options:
    """What the user asked for, and what the compiler lends a back end."""

    donated: Sequence[int] = ()  # the arguments that a run may overwrite
    # The host's threads. They are in the cache's key only with `tune`; without it, only `load` may use them.
    threads: int = 1
    tune: bool = False  # `compile` may time alternatives on the device
    relaxed: bool = False  # values may change, as docs/numerics.md allows
    # observe(stage, make) offers one of `Backend.stages` for dumping.
    observe: Observer = lambda stage, make: None
    # cached(key, build) is what `build` gives, or gave for that key in an earlier process.
    cached: Callable[[str, Callable[[], Artifact]], Artifact] = lambda key, build: build()
    store: Store = Store()  # Internal: the two halves of `cached`, for what is built in the background.
    may_share: Callable[[Node, int, int], bool] | None = None  # the back end's method, for the planner
    # Internal, for a library's state: result -> the donated argument whose memory it must take.
    pinned: Mapping[int, int] | None = None
    # progress("kernel 40 of 120") tells a waiting user how far `compile` is. Call it on the compiling thread.
    progress: Callable[[str], None] = lambda doing: None


class Export(NamedTuple):
    """A request for code that runs without Python."""

    name: str  # of the C function
    suffix: str  # of the file: ".o", ".a", ".so" or ".wasm"
    freestanding: bool = False  # one thread, and no C library


class Availability(NamedTuple):
    """A row of `hlow targets`."""

    target: str
    runs: bool  # whether programs run on this machine now
    note: str  # what they run on, or else what to install


def is_built_in(code: object) -> bool:
    """Whether hlow itself defines this class or function."""
    return (getattr(code, "__module__", None) or "").startswith("hlow.")


class Runner(ABC):
    """A loaded program. Several threads may call it at once."""

    temp_bytes: int = 0  # all the scratch that one run takes
    # Internal: result -> the argument whose memory it takes.
    donations: Mapping[int, int] = MappingProxyType({})
    reads_unaligned: bool = False  # Internal: `run` takes unaligned arrays too.

    @abstractmethod
    def run(self, arguments: tuple[Any, ...]) -> Sequence[Any]:
        """One array for each result: NumPy's, or a device array that has `__array__` and `__dlpack__`.

        Each argument has its parameter's shape and type. It is a dense, aligned NumPy array, or what `adopt`
        gave. Only donated arguments may be written to, and no result may share memory with another argument.
        """

    def adopt(self, value: Any, shape: ArrayShape) -> Any:
        """The caller's `value` as an argument that stays on the device, or None to have it as a NumPy array.

        Raises ValueError if it is on the device but is not of this shape.
        """
        return None

    def sized(self, arguments: frozenset[int], results: Mapping[int, ArrayShape]) -> Runner | None:
        """Internal: a runner whose arguments and results of these numbers need no room for padding."""
        return None

    def run_unchecked(self, arguments: tuple[Any, ...]) -> Sequence[Any] | None:
        """A short cut: runs on the caller's own values if they need no preparing, or else gives None."""
        return None

    def new_results(self, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        """Internal: the arrays that `run_into` would fill, for a caller that needs them before the run."""
        return None

    def run_into(self, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> bool:
        """Internal: like `run_unchecked`, and says whether it ran."""
        return False


class Backend(ABC):
    """Compiles and loads programs for one target. It is found in the entry point group `hlow.backends`.

    The constructor and `compile` must work without the device if the target names a chip. Any further keyword
    of the constructor is an option of `hlow.compile`; put what it changes in `fingerprint`.
    A program from the cache reaches only the constructor, `machine`, `fingerprint` and `load`.
    """

    features: ClassVar[tuple[str, ...]] = ()  # those that a target's name may have, such as "sim"
    stages: ClassVar[tuple[str, ...]] = ()  # what `compile` gives to `options.observe`, in order
    # What `supports` takes, by HLO's names, such as "add" and "f32". None is all.
    ops: ClassVar[Collection[str] | None] = None
    types: ClassVar[Collection[str] | None] = None
    storable: ClassVar[bool] = True  # If not, an artifact's header may hold any object, and is never saved.
    # Internal: its loops stop at run-time sizes. Others get a padded module that does the work of its bounds.
    follows_sizes: ClassVar[bool] = False
    links_custom_calls: ClassVar[bool] = False  # `export` takes them all, whatever `supports` says

    def __init__(self, target: Target) -> None:
        if unknown := sorted(target.features - set(self.features)):
            known = ", ".join(f"+{name}" for name in self.features) or "none"
            raise HlowError(f"unknown feature +{unknown[0]} in {str(target)!r}; {target.kind} has {known}")
        self.target = target

    @classmethod
    def survey(cls, kind: str) -> Iterable[Availability]:
        """The targets of this kind that are worth listing, and whether each runs here."""
        return [Availability(kind, True, (cls.__doc__ or "").strip().partition("\n")[0])]

    @property
    def machine(self) -> Machine:
        """What passes and code generation shape their work for. It may be of a subclass."""
        from hlow.target import cpu

        return cpu.host()

    def fingerprint(self) -> str:
        """Whatever changes `compile`'s output besides the target, the machine and this package's source."""
        return ""

    def passes(self, standard: list[Pass]) -> list[Pass]:
        """The passes to run: the standard ones, with any added, replaced or left out."""
        return standard

    def supports(self, node: Node) -> bool:
        """Whether the device can run this instruction. Those that it cannot are split off to the CPU.

        Asked just before the pass named "fuse", or after the last if there is none, so complex numbers and
        the like have been expanded. The instructions inside a reducer or comparator are asked about too.
        """
        if self.ops is not None and node.op.name not in self.ops and node.op.name not in _ALWAYS_TAKEN:
            return False
        arrays = (leaf for x in (node, *node.operands) for leaf in leaves(x.shape))
        return self.types is None or all(
            x.dtype.name in self.types or x.dtype.name == "token" for x in arrays
        )

    def claim(self, node: Node) -> str | None:
        """The name of a routine of the back end's own that computes this instruction, or None.

        Asked before any op is expanded. The instruction becomes a custom call of that name.
        """
        return None

    def may_share(self, node: Node, result: int, operand: int) -> bool:
        """Whether a kernel that can write this result over this operand may do so. Both count arrays."""
        return True

    @abstractmethod
    def compile(self, module: Module, options: Options) -> Artifact:
        """Turns a module that has been through the passes into plain data, with no address in it."""

    @abstractmethod
    def load(self, artifact: Artifact, signature: Signature, options: Options) -> Runner:
        """Readies what `compile` made, maybe in another process. Tuples in its header may now be lists."""

    def export(self, module: Module, options: Options, request: Export) -> Mapping[str, bytes]:
        """Instead of `compile`: the files of a library, by suffix, with its header under ".h"."""
        raise HlowError(f"the target {self.target} cannot write a library")
