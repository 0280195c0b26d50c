"""A contract for import-linter: no files import each other in a circle.

Its own `acyclic_siblings` looks at whole folders, and misses a circle through a package's `__init__.py`.
"""

import graphlib

from importlinter import Contract, ContractCheck, output


class NoCircles(Contract):
    """Imports inside functions and under TYPE_CHECKING count."""

    def check(self, graph, verbose):
        importers = {name: sorted(graph.find_modules_that_directly_import(name)) for name in graph.modules}
        try:
            graphlib.TopologicalSorter(importers).prepare()
        except graphlib.CycleError as error:
            return ContractCheck(kept=False, metadata={"circle": error.args[1]})
        return ContractCheck(kept=True)

    def render_broken_contract(self, check):
        output.print_error(" -> ".join(check.metadata["circle"]))
