"""How `model=libero` is made from the simulator. `scripts/reproduce libero-progress` runs it."""
