"""HTML pages about a trained model."""

from .evaluation_page import write_report
from .explanation_page import write_explanations

__all__ = ["write_explanations", "write_report"]
