"""The one learning loop."""
