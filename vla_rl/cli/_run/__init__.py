"""From each command's config to the function that does its work. Heavy modules are imported only where needed."""

from vla_rl.cli._run.job import Job as Job
