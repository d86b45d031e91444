"""`python -m vla_rl.sim.libero SCRIPT.py ARGS`: run a script whose `import libero` gets the fast engine."""

import os
import sys

from vla_rl.sim._worker import STAND_IN

_USAGE = "Usage: python -m vla_rl.sim.libero SCRIPT.py [ARGS], or python -m vla_rl.sim.libero -m MODULE [ARGS]"

if __name__ == "__main__":
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):
        sys.exit(_USAGE)
    # The path is inherited, so that the processes which the script starts get it too.
    paths = [str(STAND_IN), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
