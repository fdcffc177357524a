"""The applications behind the commands."""
