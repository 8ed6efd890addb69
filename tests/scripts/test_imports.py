"""CI runs few of the scripts, so a name that has moved would otherwise go unseen."""

import ast
import subprocess
import sys
from importlib import import_module

import pytest
from drawing import ROOT

SCRIPTS = ROOT / "scripts"


def named(pattern):
    return [path.relative_to(SCRIPTS).as_posix() for path in sorted(SCRIPTS.glob(pattern))]


@pytest.mark.parametrize("script", named("**/*.py"))
def test_what_a_script_imports_from_calibprep_exists(script):
    """Only those statements run: many scripts need other tools, or start work when imported."""
    for node in ast.walk(ast.parse((SCRIPTS / script).read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("calibprep"):
            module = import_module(node.module)
            for alias in node.names:
                assert hasattr(module, alias.name) or import_module(f"{node.module}.{alias.name}")


@pytest.mark.posix
@pytest.mark.parametrize("script", ["accuracy.py", "benchmark.py", "export_models.py"])
def test_the_scripts_that_measure_start(script):
    done = subprocess.run([sys.executable, SCRIPTS / script, "-h"], capture_output=True, text=True)
    assert done.stdout.startswith("usage:"), done.stderr
