"""The Sphinx configuration of the manual. `make docs` builds it."""

import re
from pathlib import Path

import fastpyr

ROOT = Path(__file__).parents[1]
# The site's pages whose text is a file in the repository's root.
ROOT_FILES = {"index": "README.md", "contributing": "CONTRIBUTING.md", "changelog": "CHANGELOG.md"}

project = "fastpyr"
release = fastpyr.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]

myst_heading_anchors = 3  # the same anchors as on GitHub
default_role = "literal"  # docstrings write code as `code`
smartquotes = False  # it would turn the -- of an option into a dash
autodoc_typehints = "none"  # the docstrings give readable types
autodoc_member_order = "bysource"
napoleon_use_ivar = True
napoleon_use_param = False
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"fastpyr {release}"
html_show_copyright = False
html_copy_source = False


def insert_root_files(app, docname, source):
    """Prepend a page's root file, and convert the links between the root and `docs`."""
    text = source[0]
    if docname in ROOT_FILES:
        root_text = (ROOT / ROOT_FILES[docname]).read_text(encoding="utf-8")
        text = root_text.replace("](docs/", "](") + "\n" + text
    for page, name in ROOT_FILES.items():
        text = re.sub(rf"\]\((\.\./)*{re.escape(name)}", f"](/{page}.md", text)
    source[0] = text


def setup(app):
    app.connect("source-read", insert_root_files)
