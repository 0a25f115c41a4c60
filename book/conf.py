"""Sphinx settings. The built book needs no network."""

import sys
from pathlib import Path

import dpt

sys.path.insert(0, str(Path(__file__).parent / "_ext"))

project = "dpt"
author = "the dpt developers"
release = dpt.__version__

extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated", "mathml", "regions"]
exclude_patterns = ["_build"]

myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
nb_execution_mode = "force"
nb_execution_timeout = 600
nb_execution_raise_on_error = True
nb_execution_in_temp = True
nb_merge_streams = True

autodoc_member_order = "bysource"
autodoc_typehints = "none"
default_role = "code"
napoleon_attr_annotations = False
napoleon_use_ivar = True

html_theme = "sphinx_book_theme"
html_title = "dpt"
html_math_renderer = "mathml"
html_show_copyright = False
html_static_path = ["_static"]
html_css_files = ["code.css"]
# The sidebar has the search box, so the top bar needs none.
html_theme_options = {"use_download_button": False, "navbar_persistent": []}
