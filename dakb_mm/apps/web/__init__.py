"""What ``dakb label`` and ``dakb serve`` share. It needs the ``page`` extra."""
