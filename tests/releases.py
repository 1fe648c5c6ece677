"""Earlier versions of the code, from this checkout's history."""

import functools
import io
import subprocess
import tarfile
import tempfile
from pathlib import Path

import pytest

from tests.runs import REPOSITORY
from tests.warm_start import warm_python

_FOLDER = tempfile.TemporaryDirectory(prefix="release-")
# An editable install would supply today's version of any package that the release lacks.
_GUARD = """import sys
sys.meta_path[:] = [each for each in sys.meta_path if not each.__module__.startswith("__editable___visionrig")]
import framework
assert framework.__file__.startswith({!r})
"""


@functools.cache
def check_out(commit):
    """Returns a folder with the commit's files. Tests share it and its bytecode, so none may change it."""
    archive = subprocess.run(["git", "archive", commit], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs the commit {commit} in this checkout's history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as opened:
        opened.extractall(folder := Path(_FOLDER.name, commit), filter="data")
    return folder


def run_release(release, code, *arguments):
    """Runs the code with the `framework` of that folder."""
    result = warm_python("-c", _GUARD.format(str(release)) + code, *arguments, env={"PYTHONPATH": str(release)})
    assert result.returncode == 0, result.stdout
