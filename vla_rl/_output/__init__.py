"""What a run leaves in its folder: the result, the report and the metrics."""
