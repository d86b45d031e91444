from vla_rl._settings.envs import PERTURBATIONS  # noqa: F401  # TRANSITIONAL
