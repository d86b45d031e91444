"""LeRobot data sets, without importing lerobot: v2.0 to v3.0 are read, and v3.0 is written."""
