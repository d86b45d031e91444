"""Real arms. Nothing is here yet: no physical robot is supported."""
