import jax
import pytest

import hlow
from hlow.passes.pipeline import run_passes, standard_passes
from hlow.passes.relaxed import uses


@pytest.fixture
def relaxed():
    """Rewrites a JAX function for a described machine, and runs that here. Gives the rewrites too."""

    def run(function, *arguments, machine, target="cpu"):
        table = standard_passes(relaxed=True)
        table = table[: [step.name for step in table].index("relax") + 1]
        with uses.listening() as found:
            module = hlow.parse(jax.jit(function, keep_unused=True).lower(*arguments).as_text())
            module = run_passes(module, machine, table=table, verify=True)
        return hlow.compile(module, target)(*arguments), [use.rewrite for use in found]

    return run
