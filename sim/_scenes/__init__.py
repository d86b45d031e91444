"""From a task to its cached model, and from a start's id to where everything stands."""
