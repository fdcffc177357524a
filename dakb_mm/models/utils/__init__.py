"""Layers and helpers that several registered modules share."""
