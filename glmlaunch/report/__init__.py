"""The ladder with its setup and method, for other people to read."""

from glmlaunch.report.facts import Facts, gather
from glmlaunch.report.markdown import as_markdown
from glmlaunch.report.page import as_html
from glmlaunch.report.sheet import as_csv

__all__ = ["Facts", "as_csv", "as_html", "as_markdown", "gather"]
