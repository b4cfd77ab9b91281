project = "simpleio"
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
default_role = "literal"
html_show_copyright = False
