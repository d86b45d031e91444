import sys  # TRANSITIONAL

from vla_rl.sim._cpu import stepping

sys.modules[__name__] = stepping
