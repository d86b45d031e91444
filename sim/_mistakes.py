from vla_rl.sim.expert import MISTAKES, MistakenExpert  # noqa: F401  # TRANSITIONAL
