"""``dakb label``: a web page for labelling images with active learning."""
