"""``dakb serve``: a web page and an HTTP endpoint for predictions."""
