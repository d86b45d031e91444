"""Data that ships with the package: the task table, asset digests and the report template."""
