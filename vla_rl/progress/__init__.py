"""Progress models: how far a task has come, judged from video."""
