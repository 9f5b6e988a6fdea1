"""Renders the C header and the launchers' sources. Templates substitute; Python decides."""

from collections.abc import Mapping

from itfs import abi
from itfs.errors import Error
from itfs.toolchain import sources

HEADER_TEMPLATE = "templates/itfs.h.jinja"


def header_values() -> dict[str, object]:
    return {
        "enums": {
            enum.__name__.lower(): {f"ITFS_{enum.__name__.upper()}_{item.name}": item.value for item in enum}
            for enum in abi.ENUMS
        },
        "declarations": {op: struct.declaration() for op, struct in abi.STRUCTS.items()},
        "planned": [
            op for op, struct in abi.STRUCTS.items() if any(f.name == "tactic" for f in struct.sizes)
        ],
    }


def header() -> str:
    """The text of itfs.h, which declares every library's functions."""
    return render(sources.snapshot(HEADER_TEMPLATE), HEADER_TEMPLATE, header_values())


def render(files: sources.Files, template: str, values: Mapping[str, object]) -> str:
    import jinja2  # a tenth of a second that a warm cache must not pay

    texts = {name.removeprefix("templates/"): content.decode() for name, content in files.items()}
    environment = jinja2.Environment(
        loader=jinja2.DictLoader(texts),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    try:
        return environment.get_template(template.removeprefix("templates/")).render(values)
    except jinja2.TemplateError as error:
        raise Error(f"can't render {template}: {error}") from error
