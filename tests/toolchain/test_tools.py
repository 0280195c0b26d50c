"""The programs that make code outside this process."""

import pytest

from hlow import HlowError
from hlow.toolchain import tools


def test_a_tools_warnings_do_not_hide_its_error(tmp_path):
    linker = tmp_path / "linker"
    linker.write_text("#!/bin/sh\n" + "echo warning: minor >&2\n" * 4 + "echo error: the cause >&2\nexit 1\n")
    linker.chmod(0o700)
    with pytest.raises(HlowError, match="failed: error: the cause"):
        tools.convert(str(linker), [], {})
