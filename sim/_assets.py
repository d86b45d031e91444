from vla_rl.sim._scenes.assets import asset_digests, ensure_assets  # noqa: F401  # TRANSITIONAL

digests = asset_digests
