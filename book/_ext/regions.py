"""The `region` directive: the source between the comments `region book:NAME` and `endregion book:NAME`.

Names match whole. A missing, unclosed, repeated or unused region fails the build.
"""

import re
import textwrap
from functools import cache
from pathlib import Path

from docutils import nodes
from sphinx.errors import ExtensionError
from sphinx.util.docutils import SphinxDirective

_MARKER = re.compile(r"\s*(?:#|//) (region|endregion) book:(\S+)\s*")
_LANGUAGES = {".py": "python", ".h": "cpp"}
_used = set()


@cache
def _regions(root):
    """Return {name: (path, text)} for the source under `root`."""
    found = {}
    paths = (path for folder in ("dpt", "kernels", "examples") for path in (root / folder).rglob("*"))
    for path in sorted({path.resolve() for path in paths if path.suffix in _LANGUAGES}):
        opened = {}
        for line in path.read_text(encoding="utf-8").splitlines():
            marker = _MARKER.fullmatch(line)
            if marker is None:
                for lines in opened.values():
                    lines.append(line)
            elif marker[1] == "region" and marker[2] not in found | opened:
                opened[marker[2]] = []
            elif marker[1] == "endregion" and marker[2] in opened:
                found[marker[2]] = path, textwrap.dedent("\n".join(opened.pop(marker[2]))).strip("\n")
            else:
                raise ExtensionError(f"{path}: the region {marker[2]} is repeated, or ends without a start")
        if opened:
            raise ExtensionError(f"{path}: the region {next(iter(opened))} is not closed")
    return found


class Region(SphinxDirective):
    required_arguments = 1

    def run(self):
        name, root = self.arguments[0], Path(self.env.srcdir).resolve().parent
        if name not in _regions(root):
            raise ExtensionError(f"{self.get_location()}: the source has no region {name}")
        _used.add(name)
        path, text = _regions(root)[name]
        source = nodes.paragraph(
            "", "", nodes.literal(text=path.relative_to(root).as_posix()), nodes.Text(":")
        )
        return [source, nodes.literal_block(text, text, language=_LANGUAGES[path.suffix])]


def _read_every_page(app, env, names):
    names[:] = sorted(env.found_docs)


def _check_all_used(app, env):
    if unused := sorted(set(_regions(Path(app.srcdir).resolve().parent)) - _used):
        raise ExtensionError(f"no page shows the regions {', '.join(unused)}")


def setup(app):
    app.add_directive("region", Region)
    app.connect("env-before-read-docs", _read_every_page)
    app.connect("env-check-consistency", _check_all_used)
