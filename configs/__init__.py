"""Built-in recipes, and the profiles of arms. Defaults are not here, but in the settings classes."""
