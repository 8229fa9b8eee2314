"""Configuration files: YAML whose sections hold the options of the commands."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import yaml

from opscorrect.choices import DEFAULT_OUTPUTS
from opscorrect.errors import InputError, format_names, wrap_read_errors
from opscorrect.paths import PathInput

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")

_SHARED_SECTIONS = {"inspect": ("screen", "design"), "ingest": ("screen",), "train": ("screen", "design", "ingest")}
"""The sections that a command reads before its own. `train` extracts the crops if `ingest` has not."""
_SECTIONS = ("screen", "design", "simulate", *DEFAULT_OUTPUTS)
_WORKFLOW_KEYS = ("out", "gpus", "ranks", "resources")
_PRODUCERS = {"run": "train", "embeddings": "embed", "profiles": "profiles"}
"""For each parameter that names an earlier output, the command that writes it."""
_SCREEN_LOCATIONS = {"plates", "crops", "features"}


class _Loader(yaml.SafeLoader):
    """A loader that reads 1e-3 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789")
)


def _read_sections(path: Path) -> dict[str, Any]:
    with wrap_read_errors(path, "--config takes a YAML file."):
        config = yaml.load(path.read_bytes(), _Loader) or {}
    if not isinstance(config, dict):
        raise InputError(f"{path} must hold sections of options, such as 'train: {{steps: 500}}'.")
    for name, section in config.items():
        if name not in (*_SECTIONS, *_WORKFLOW_KEYS):
            raise InputError(f"{path} has the unknown section {name}. The sections are {format_names(_SECTIONS, 20)}.")
        if name in _SECTIONS:
            if not isinstance(section, dict | None):
                raise InputError(f"Section {name} of {path} must map options to values, not be {section!r}.")
            config[name] = {str(option).replace("-", "_"): value for option, value in (section or {}).items()}
    return config


def _get_output_path(config: Mapping[str, Any], command: str) -> str | None:
    if config.get(command, {}).get("out"):
        return str(config[command]["out"])
    if config.get("out") and command in DEFAULT_OUTPUTS:
        return str(Path(str(config["out"]), DEFAULT_OUTPUTS[command]))
    return None


def read_config(
    path: PathInput, command: str, parameters: Collection[str] | None, arguments: Mapping[str, Any]
) -> dict[str, Any]:
    """Read the options that the file at `path` gives to `command`, and that `arguments` do not override.

    `parameters` are the names that the command accepts; None accepts any.
    """
    config = _read_sections(Path(path))
    if arguments.get("out") and Path(arguments["out"]).exists() and Path(arguments["out"]).samefile(path):
        raise InputError(f"Writing {arguments['out']} would overwrite the input {path}. Choose another --out.")
    derived = {name: _get_output_path(config, producer) for name, producer in _PRODUCERS.items()}
    derived["device"] = "cpu" if config.get("gpus") == 0 else None
    options = {name: value for name, value in derived.items() if name in (parameters or ())}
    for section in (*_SHARED_SECTIONS.get(command, ()), command):
        for name, value in config.get(section, {}).items():
            if name == "config" or (parameters is not None and name not in parameters):
                raise InputError(
                    f"Section {section} of {path} has {name}, which is not an option of {command}. "
                    f"See opscorrect {command} --help."
                )
            options[name] = value
    options["out"] = _get_output_path(config, command)
    if _SCREEN_LOCATIONS & arguments.keys():
        options = {name: value for name, value in options.items() if name not in _SCREEN_LOCATIONS}
    if _is_crop_cache(arguments.get("crops")):  # `ingest` has applied the screen's options.
        applied_names = {*config.get("screen", ()), *config.get("ingest", ())} - {"out", "force", "query"}
        options = {name: value for name, value in options.items() if name not in applied_names}
    return {name: value for name, value in options.items() if value not in (None, []) and name not in arguments}


def _is_crop_cache(crops: object) -> bool:
    if crops is None:
        return False
    from opscorrect.datasets.options import ScreenOptions  # These import pandas, which --help must not wait for.
    from opscorrect.outputs import find_manifest

    paths = ScreenOptions.parse_value("crops", crops)
    return not isinstance(paths, tuple) or find_manifest(Path(paths[0])) is not None


def accept_config(command: str) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """Make a function fill the arguments that it is not passed from the file that its `config` keyword names."""

    def decorate_function(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        signature = inspect.signature(function)
        accepts_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())

        @wraps(function)
        def call_with_config(*positional: Any, **keywords: Any) -> Result:
            path = keywords.pop("config", None)
            if path is not None:
                keywords = {name: value for name, value in keywords.items() if value is not None}
                arguments = dict(zip(signature.parameters, positional, strict=False)) | keywords
                keywords |= read_config(path, command, None if accepts_any else signature.parameters, arguments)
            return function(*positional, **keywords)

        return call_with_config

    return decorate_function
