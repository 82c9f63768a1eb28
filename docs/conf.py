"""Sphinx's settings. `make docs` builds the manual and the API reference, with no warning."""

import sys
from unittest.mock import MagicMock

import rerank

# Spark is 400 MB, and Sphinx's mocks fail on annotations such as `DataFrame | None`.
for module in ("", ".sql", ".sql.types"):
    sys.modules[f"pyspark{module}"] = MagicMock()

project = "audience-rerank"
release = rerank.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.autosummary", "sphinx.ext.napoleon"]
html_theme = "furo"

# The source directory is the repository, so that links to and from the README resolve.
root_doc = "docs/index"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md", "docs/*.rst"]
myst_heading_anchors = 3

default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_default_options = {"exclude-members": "build_blocks"}
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_rtype = False


def replace_summary_colon(_app, object_type, _name, _object, _options, lines):
    """Replace the colon in the summary of a property, which Napoleon would parse as its type."""
    if object_type in ("property", "attribute") and lines:
        lines[0] = lines[0].replace(": ", " \N{EM DASH} ")


def setup(app):
    """Register `replace_summary_colon` before Napoleon."""
    app.connect("autodoc-process-docstring", replace_summary_colon, priority=100)
