"""Devices, file I/O, errors, registry lookups and patches to upstream libraries."""
