import sys

from vla_rl.cli import main

sys.exit(main())
