"""``dakb predict``: resumable batch prediction, its output files, and sorting by class."""
