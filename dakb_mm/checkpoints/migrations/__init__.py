"""Migrations from earlier stored formats to the current one."""
