"""The `--config` option, which every command gets when it is registered."""

from collections.abc import Mapping
from typing import Any

import click

from opscorrect.api.config import read_config


class ConfigOption(click.Option):
    """An option that is processed first, and turns the values of a YAML file into defaults of the others."""

    def __init__(self) -> None:
        super().__init__(
            ["--config"],
            metavar="FILE",
            is_eager=True,
            expose_value=False,
            help="A YAML file with a section of options for each command. The command line overrides it.",
        )

    def handle_parse_result(
        self, context: click.Context, arguments: Mapping[str, Any], remaining: list[str]
    ) -> tuple[Any, list[str]]:
        path, remaining = super().handle_parse_result(context, arguments, remaining)
        if isinstance(path, str):
            parameters = {str(parameter.name): parameter for parameter in context.command.params}
            options = {name: value for name, value in arguments.items() if isinstance(parameters[name], click.Option)}
            values = read_config(path, str(context.command.name), parameters, options)
            context.default_map = {name: _to_default(parameters[name], value) for name, value in values.items()}
        return path, remaining


def _to_default(parameter: click.Parameter, value: object) -> object:
    """Convert a YAML value to what the command line would hold, so that click validates it."""
    if isinstance(value, dict):
        value = [f"{role}={name}" for role, name in value.items()]
    texts = [str(item) for item in value] if isinstance(value, list) else [str(value)]
    if parameter.multiple or parameter.nargs != 1:
        return texts
    if len(texts) > 1:
        raise click.BadParameter(f"--config gives {len(texts)} values, and it takes one.", param=parameter)
    return texts[0]
