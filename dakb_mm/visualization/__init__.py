"""Draws explanations and charts. It imports nothing from ``apis`` or ``apps``."""
