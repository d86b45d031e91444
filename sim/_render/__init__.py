"""Drawing LIBERO scenes, on the CPU or through OpenGL. Private."""
