"""Does what `quantize --for TOOL` tells its user to do."""

import json
import re
import shlex
import subprocess
import sys
import textwrap
from pathlib import Path

CALIBPREP = [sys.executable, "-m", "calibprep"]


def follow_printed_steps(arguments):
    """Quantizes, saves the printed lines, and gives the JSON of the printed `compare` command."""
    printed = subprocess.check_output([*CALIBPREP, "quantize", *arguments.split()], text=True)
    file, lines = re.search(r"(\S+\.py):\n((?:  .*\n)+)", printed).groups()
    Path(file).write_text(textwrap.dedent(lines))
    words = shlex.split(re.search(r"(?m)^  calibprep (compare .*)", printed)[1])
    return json.loads(subprocess.check_output([*CALIBPREP, *words, "--json"]))
