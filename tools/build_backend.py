"""setuptools' build backend, made to compile against the torch that will run the extension.

pip builds in an isolated environment. Listing torch as a build requirement would put the newest
release there, and the extension would not load beside the installed one.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403


def _borrow_installed_torch() -> bool:
    isolation = ("PYTHONPATH", "PYTHONNOUSERSITE")
    environment = {name: value for name, value in os.environ.items() if name not in isolation}
    command = [sys.executable, "-c", "import json, sys; print(json.dumps(sys.path[1:]))"]
    output = subprocess.check_output(command, env=environment, text=True)
    paths = json.loads(output.splitlines()[-1])
    if not any((Path(path) / "torch" / "version.py").exists() for path in paths):
        return False
    sys.path.extend(path for path in paths if path not in sys.path)
    return True


_has_torch = _borrow_installed_torch()


def get_requires_for_build_wheel(config_settings: dict | None = None) -> list[str]:
    return (
        build_meta.get_requires_for_build_wheel(config_settings) if _has_torch else ["torch>=2.11"]
    )


get_requires_for_build_sdist = get_requires_for_build_editable = get_requires_for_build_wheel
