"""`opbase ops`."""

from typing import Annotated

from typer import Argument, Option

from opbase.cli import options


def command(
    operators: Annotated[
        list[str] | None, Argument(metavar="OP", help="Describe these in full.")
    ] = None,
    plugins: options.PluginOption = None,
    as_markdown: Annotated[bool, Option("--markdown", help="Print a reference page.")] = False,
    as_json: options.JsonOption = False,
) -> None:
    from opbase.frontends.plugins import load_plugins
    from opbase.reporting.display.terminal import console, table
    from opbase.runtime.operators.registry import operator_class, operator_classes
    from opbase.studies.catalog import catalog, markdown

    load_plugins(plugins or ())
    entries = catalog(map(operator_class, operators or operator_classes()))
    if as_json:
        options.print_json([entry._asdict() for entry in entries])
    elif as_markdown:
        print(markdown(entries), end="")
    elif operators:
        print(
            "\n\n".join(
                f"{entry.signature}\n\n{entry.description}\n\ndtypes: {', '.join(entry.dtypes)}\n"
                f"tiling: {', '.join([*entry.tiling, 'bypass'])}"
                for entry in entries
            )
        )
    else:
        rows = [(entry.library, entry.name, entry.summary.replace("`", "")) for entry in entries]
        console().print(table(["library", "operator", "gives"], rows))
        print("`opbase ops NAME` prints an operator's inputs, attributes, dtypes and tiling keys.")
