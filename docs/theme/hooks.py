"""MkDocs hooks: the executed notebooks become pages, and LaTeX becomes MathML."""

import html
import re
from importlib.resources import files as package_files
from pathlib import Path

from latex2mathml.converter import convert
from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File
from nbconvert import MarkdownExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted(path.stem for path in ROOT.glob("notebooks/*.py"))


def on_config(config):
    section = next(item for item in config.nav if isinstance(item, dict) and "Notebooks" in item)
    section["Notebooks"] = [f"notebooks/{name}.md" for name in NOTEBOOKS]


def on_files(files, config):
    # MathML needs a font with a MATH table, and many systems have none.
    font = package_files("ziamath.fonts") / "STIXTwoMath-Regular.ttf"
    files.append(File.generated(config, f"theme/{font.name}", content=font.read_bytes()))

    # Coalescing the streams leaves only the last state of each progress bar.
    exporter = MarkdownExporter(preprocessors=[CoalesceStreamsPreprocessor])
    for name in NOTEBOOKS:
        executed = ROOT / "build" / "notebooks" / f"{name}.ipynb"
        if not executed.exists():
            raise PluginError(f"{executed} is missing. `make docs` runs the notebooks first.")
        text, resources = exporter.from_filename(str(executed), {"output_files_dir": name})
        text += f"\n\nThe source of this page is `notebooks/{name}.py`.\n"
        for path, content in {f"{name}.md": text, **resources["outputs"]}.items():
            files.append(File.generated(config, f"notebooks/{path}", content=content))


def on_page_markdown(markdown, **_):
    """A link to a notebook's source works in the repository. Here it leads to its page."""
    return re.sub(r"\.\./(notebooks/\w+)\.py(?=[)#])", r"\1.md", markdown)


def on_page_content(content, **_):
    """Browsers draw MathML themselves, so the site needs no script for formulas."""

    def mathml(match):
        display = "block" if match["tag"] == "div" else "inline"
        markup = convert(html.unescape(match["latex"]), display=display)
        # latex2mathml takes \sim and \log for variables, which get no space around them.
        markup = markup.replace("<mi>&#x0007E;</mi>", "<mo>∼</mo>")
        return markup.replace("<mi>log</mi>", '<mo lspace="0" rspace="0.17em">log</mo>')

    formula = r'<(?P<tag>span|div) class="arithmatex">\\[(\[](?P<latex>.*?)\\[)\]]</(?P=tag)>'
    return re.sub(formula, mathml, content, flags=re.S)
