"""Drawing LIBERO scenes: on the CPU (`cpu`), or through OpenGL (`opengl`).

The CPU renderer draws a frame in `layers`, each in three passes: `raster` finds the nearest triangle at each sample,
`shading` lights the corners of those that show, and `pixels` textures them and averages each pixel's samples.
"""
