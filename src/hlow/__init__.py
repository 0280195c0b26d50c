"""hlow compiles tensor programs to machine code."""

import sys
from typing import TYPE_CHECKING

from hlow.lazy import lazy_names

if sys.platform == "win32":
    from hlow.windows import Refusal

    sys.meta_path.insert(0, Refusal())

if TYPE_CHECKING:
    from hlow.compiler.entry import compile as compile
    from hlow.compiler.entry import load as load
    from hlow.compiler.executable import Executable as Executable
    from hlow.compiler.implicit import seed as seed
    from hlow.errors import FallbackWarning as FallbackWarning
    from hlow.errors import HlowError as HlowError
    from hlow.errors import RecompilationWarning as RecompilationWarning
    from hlow.frameworks.jax.jit import jit as jit
    from hlow.readers import parse as parse
    from hlow.readers.source import from_tensorflow as from_tensorflow
    from hlow.runtime.user_calls import register_custom_call as register_custom_call
else:  # The same names, loaded on first use, so that importing hlow takes no time.
    __all__, __getattr__, __dir__ = lazy_names(
        __name__,
        {
            "hlow.runtime.user_calls": ["register_custom_call"],
            "hlow.compiler.executable": ["Executable"],
            "hlow.compiler.implicit": ["seed"],
            "hlow.compiler.entry": ["compile", "load"],
            "hlow.errors": ["FallbackWarning", "HlowError", "RecompilationWarning"],
            "hlow.frameworks.jax.jit": ["jit"],
            "hlow.readers": ["parse"],
            "hlow.readers.source": ["from_tensorflow"],
        },
    )
