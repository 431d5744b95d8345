import sys
from pathlib import Path

from stoker.cli import main

# `python -m` looks in the working directory first, where a project's own `utils` would hide Stoker's.
if sys.path[0] == str(Path.cwd()):
    sys.path[0] = str(Path(__file__).parents[1])
main(prog_name="stoker")
