"""Render the API reference as Markdown, from `inspect.signature` and Google-style docstrings."""

import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Iterator
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from IPython.display import Markdown

import conceptscale as cs

ROOT = Path(__file__).parents[1]
SIGNATURE_WIDTH = 88
_SECTION = re.compile(r"^(Args|Attributes|Returns|Raises|Warns):\n((?:    .*\n?|\n(?=    ))+)", re.MULTILINE)
_SECTION_TITLES = {"Args": "Parameters"}


class _Annotation(str):
    "An annotation's text, which `inspect.Signature` prints without quotes."

    def __repr__(self) -> str:
        return str(self)


def format_signature(member: Any, annotated: bool = True) -> str:
    "Return the call signature of a function or class, without `self`."
    signature = inspect.signature(member, annotation_format=Format.STRING)
    empty = inspect.Signature.empty

    def format_annotation(annotation: Any) -> Any:
        return _Annotation(annotation) if annotated and annotation not in (empty, "None") else empty

    parameters = [
        parameter.replace(annotation=format_annotation(parameter.annotation))
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    signature = inspect.Signature(parameters, return_annotation=format_annotation(signature.return_annotation))
    return f"{member.__name__}{signature.format(max_width=SIGNATURE_WIDTH if annotated else None)}"


def _render_section(match: re.Match[str]) -> str:
    title, body = match.groups()
    entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", textwrap.dedent(body).strip())]
    if title == "Returns":
        return f"**Returns.** {' '.join(entries)}\n"
    items = [re.sub(r"^([\w*., ]+):", r"`\1`:", entry) for entry in entries]
    return f"**{_SECTION_TITLES.get(title, title)}**\n\n" + "".join(f"- {item}\n" for item in items)


def render_docstring(member: Any) -> str:
    "Return the docstring of `member`, with its Google-style sections as lists."
    return _SECTION.sub(_render_section, inspect.getdoc(member) or "").strip()


def get_summary(member: Any) -> str:
    "Return the first paragraph of the docstring of `member`."
    return " ".join(render_docstring(member).split("\n\n")[0].split())


@cache
def find_notebook(module: str) -> str:
    "Return the path, relative to nbs/, of the notebook that exports `module`."
    *packages, name = module.split(".")[1:]
    directive = f'#| default_exp {module.removeprefix("conceptscale.")}"'
    paths = sorted(Path(ROOT, "nbs/api", *packages).glob("*.ipynb"), key=lambda path: name not in path.stem)
    path = next(path for path in paths if directive in path.read_text(encoding="utf-8"))
    return path.relative_to(ROOT / "nbs").as_posix()


def get_public_name(member: Any) -> str:
    "Return the name by which a user reaches `member`."
    return f"{'cs' if member.__name__ in cs.__all__ else member.__module__}.{member.__name__}"


def _render_definition(member: Any, signature: bool = True) -> str:
    code = f"```python\n{format_signature(member)}\n```\n\n" if signature else ""
    source = f"`{get_public_name(member)}`, in [its notebook](../../{find_notebook(member.__module__)})."
    return f"{code}{render_docstring(member)}\n\n{source}"


def _render_members(owner: type, names: str) -> Iterator[str]:
    for name in names.split():
        member = getattr(owner, name)
        is_property = isinstance(member, property | cached_property)
        code = "" if is_property else f"```python\n{format_signature(member)}\n```\n\n"
        yield f"## {name}\n\n{code}{render_docstring(member)}"


def render_class(owner: type, names: str = "", constructor: bool = True) -> Markdown:
    "Render the page of the class `owner`, with a section for each of the space-separated member `names`."
    return Markdown("\n\n".join([_render_definition(owner, constructor), *_render_members(owner, names)]))


def render_functions(*functions: Any) -> Markdown:
    "Render a section for each function."
    return Markdown("\n\n".join(f"## {function.__name__}\n\n{_render_definition(function)}" for function in functions))


def render_index(*members: Any, page: str = "functions", prefix: str = "") -> Markdown:
    "Render a list of calls and summaries. A class links to its own page, and a function to its section of `page`."
    items = []
    for member in members:
        name = member.__name__
        link = f"classes/{name}.ipynb" if inspect.isclass(member) else f"classes/{page}.ipynb#{name}"
        label = prefix + name if prefix else get_public_name(member)
        parameters = format_signature(member, annotated=False).removeprefix(name)
        items.append(f"- [`{label}`]({link})`{parameters}`  \n  {get_summary(member)}")
    return Markdown("\n".join(items))


def render_method_index(owner: type, names: str, prefix: str) -> Markdown:
    "Render the index entries of the space-separated methods `names` of `owner`."
    return render_index(*(getattr(owner, name) for name in names.split()), page=owner.__name__, prefix=prefix)
