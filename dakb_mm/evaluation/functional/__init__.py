"""Confidence intervals and calibration, as pure functions."""
