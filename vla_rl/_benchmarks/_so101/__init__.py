"""An SO-101 in MuJoCo, with its motor bus, leader arm, cameras and operator, for `vla-rl deploy` to drive."""
