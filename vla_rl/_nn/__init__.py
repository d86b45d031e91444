"""Layers, pretrained encoders and weight files that several kinds of model share."""
