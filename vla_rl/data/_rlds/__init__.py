"""RLDS, as TensorFlow Datasets stores it, read without TensorFlow."""
