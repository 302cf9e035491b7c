"""Sphinx's settings, for `make docs`.

The pages are plain Markdown. What only a site needs, the navigation and the reference's entries, is
added here as they are read.
"""

import importlib
import inspect
import re
import sys
from pathlib import Path

from sphinx.util import logging
from sphinx.util.inspect import signature, stringify_signature

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

project = "pyc10d"
release = importlib.import_module(project).__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx.ext.viewcode"]

# The source folder is the repository, so that relative links mean what they do on a git host.
root_doc = "README"
include_patterns = ["README.md", "docs/**.md"]
myst_heading_anchors = 4
default_role = "literal"

autodoc_mock_imports = ["torch"]
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 100

html_theme = "furo"
html_title = f"{project} {release}"
html_show_copyright = False

REFERENCE = "docs/reference"
MODULE_SECTION = re.compile(r"^## `([\w.]+)`\n.*?(?=^## |\Z)", re.M | re.S)
# What a class inherits from these is documented with them, or is not ours.
BASES = "BaseException, OSError, str, int, tuple, Enum, Store"


def public_names(module):
    return getattr(importlib.import_module(module), "__all__", [])


def with_entries(section):
    """A module's docstring describes its constants, and each submodule has its own section."""
    module = section[1]
    options = f"   :members:\n   :undoc-members:\n   :inherited-members: {BASES}\n"
    constants, functions, classes = [], [], []
    for name in public_names(module):
        # This one is imported on first use, which must be under autodoc's stand-in for torch.
        value = type if name == "RemoteModule" else getattr(sys.modules[module], name)
        if inspect.isclass(value):
            bases = "   :show-inheritance:\n" * issubclass(value, Exception)
            classes.append(f".. autoclass:: {name}\n{options}{bases}")
        elif callable(value):
            functions.append(f".. autofunction:: {name}\n")
        elif not inspect.ismodule(value):
            constants.append(f".. py:data:: {name}\n   :value: {value!r}\n")
    entries = "\n".join([f".. automodule:: {module}\n", *constants, *functions, *classes])
    return f"{section[0]}\n```{{eval-rst}}\n{entries}```\n\n"


def navigation(readme):
    """The parts and pages of the README's index. Sphinx warns of a page that is in none."""
    trees = ""
    for part, table in re.findall(r"^### (.*)\n\n((?:\|.*\n)+)", readme, re.M):
        pages = "\n".join(re.findall(r"^\| \[[^]]*\]\((docs/[^)#]+)\.md\)", table, re.M))
        trees += f"\n```{{toctree}}\n:hidden:\n:caption: {part}\n\n{pages}\n```\n"
    return trees


def without_folder_links(text, folder):
    """A site has no page for a folder, so only the link's words remain."""
    link = r"\[([^]]*)\]\(([^)#]+)\)"
    return re.sub(link, lambda found: found[1] if (folder / found[2]).is_dir() else found[0], text)


def complete_page(app, name, source):
    source[0] = without_folder_links(source[0], (ROOT / name).parent)
    if name == root_doc:
        source[0] += navigation(source[0])
    elif name == REFERENCE:
        source[0] = MODULE_SECTION.sub(with_entries, source[0])


def own_signature(app, what, name, value, *unused):
    """The stand-in for torch's Module would lend its own signature to a subclass."""
    if name != "pyc10d.nn.RemoteModule":
        return None
    parameters = signature(value.__init__, bound_method=True)
    return stringify_signature(
        parameters, show_return_annotation=False, unqualified_typehints=True
    ), None


def check_reference(app, env):
    entries = env.get_domain("py").objects
    for module in MODULE_SECTION.findall((ROOT / f"{REFERENCE}.md").read_text()):
        for name in public_names(module):
            if f"{module}.{name}" not in entries:
                logging.getLogger(__name__).warning(f"{module}.{name} is not in the reference")


def write_index(app, error):
    if error is None and app.builder.name == "html":
        (app.outdir / "index.html").write_bytes((app.outdir / f"{root_doc}.html").read_bytes())


def setup(app):
    app.connect("source-read", complete_page)
    app.connect("autodoc-process-signature", own_signature)
    app.connect("env-check-consistency", check_reference)
    app.connect("build-finished", write_index)
