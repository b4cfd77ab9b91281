project = "simpleio"
extensions = ["sphinx.ext.autodoc"]
autodoc_member_order = "bysource"
autodoc_typehints = "none"
default_role = "literal"
html_show_copyright = False


def link_pages(app, tree, name):
    """Pages link to each other's sources, so that they read without Sphinx."""
    for node in tree.findall(lambda node: node.tagname == "reference"):
        if node.get("refuri", "").endswith(".rst") and "://" not in node["refuri"]:
            node["refuri"] = node["refuri"].removesuffix(".rst") + ".html"


def setup(app):
    app.connect("doctree-resolved", link_pages)
