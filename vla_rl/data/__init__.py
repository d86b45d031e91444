"""Episodes in and out of LeRobot data sets. Private."""
