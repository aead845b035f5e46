"""Every build option, declared once, and how its value is found."""

import difflib
import os
import re
import shutil
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path


class OptionError(Exception):
    """A name or value that cannot be used."""


# A parser turns any accepted spelling into the one that CMake reads, or raises ValueError with
# what it expected.


def _switch(text: str) -> str:
    if text.upper() in ("ON", "TRUE", "YES", "1"):
        return "ON"
    if text.upper() in ("OFF", "FALSE", "NO", "0"):
        return "OFF"
    raise ValueError("ON or OFF")


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        for choice in choices:
            if choice.lower() == text.lower():
                return choice
        raise ValueError(" or ".join(choices))

    return parse


def _path(text: str) -> str:
    # Not resolved: following an interpreter's link would leave its virtual environment.
    return os.path.abspath(os.path.expanduser(text))


def _interpreter(text: str) -> str:
    if found := shutil.which(os.path.expanduser(text)):
        return _path(found)
    raise ValueError("an executable Python")


def _folders(text: str) -> str:
    folders = [_path(part) for part in re.split("[;:]", text) if part]
    if not all(map(os.path.isdir, folders)):
        raise ValueError('existing folders, separated by ";" or ":"')
    return ";".join(folders)


def _modules(text: str) -> str:
    modules = re.findall(r"[^;,\s]+", text)
    if not all(part.isidentifier() for module in modules for part in module.split(".")):
        raise ValueError('Python module names, separated by ","')
    return ";".join(modules)


@dataclass(frozen=True)
class Option:
    name: str
    parse: Callable[[str], str]
    default: str
    help: str
    # Whether the environment or a profile can change it after installation.
    at_run_time: bool = False

    @property
    def variable(self) -> str:
        """Its name in the environment, and as a variable inside CMake."""
        return self.name if self.name.startswith("INFINI") else f"GRAPHKILN_{self.name}"


_TABLE = (
    Option("INFINI", _switch, "", "Build the Infini plugin. ON if a prefix is given, else OFF"),
    Option("INFINIOPS_ROOT", _path, "", "Where InfiniOps is installed", True),
    Option("INFINIRT_ROOT", _path, "", "Where InfiniRT is installed, if not with InfiniOps", True),
    Option("INFINIOPS_CXX11_ABI", _one_of("0", "1"), "", "The plugin's C++11 ABI, if not detected"),
    Option("PYTHON", _interpreter, "", "The target interpreter, if not the one that builds"),
    Option("PROVIDER_MODULES", _modules, "", "Modules that register a device with PyTorch"),
    Option("INFINIOPS_PROVIDER_MODULES", _modules, "", "Takes the place of PROVIDER_MODULES", True),
    Option("INFINIOPS_PROVIDER_LIBRARY_DIRS", _folders, "", "Where vendor libraries are", True),
    Option(
        "TYPE", _one_of("Release", "RelWithDebInfo", "Debug"), "Release", "The CMake build type"
    ),
    Option("TEST", _switch, "OFF", "Build the C++ tests"),
    Option("BACKTRACE", _switch, "OFF", "Print a native stack trace on a crash; needs libdw"),
    Option("USE_PROTOBUF", _switch, "OFF", "Accepted for InfiniTensor's scripts; has no effect"),
    Option("PROFILE", str, "", "A table of PROFILE_FILE to take options from"),
    Option("PROFILE_FILE", _path, "~/.config/graphkiln/profiles.toml", "A TOML file of profiles"),
)
OPTIONS = {option.name: option for option in _TABLE}
_BY_VARIABLE = {option.variable: option for option in _TABLE}
# The variables of InfiniCore and of InfiniOps' own build, each one slip away from ours.
_NOT_OURS = {"INFINI_ROOT", "INFINI_RT_ROOT"}


@dataclass(frozen=True)
class Setting:
    value: str
    origin: str


class Settings(dict[str, Setting]):
    """The resolved options, by name."""

    def plain(self) -> dict[str, str]:
        return {name: setting.value for name, setting in self.items()}

    def is_on(self, name: str) -> bool:
        return self[name].value == "ON"

    def listed(self, name: str) -> list[str]:
        return [item for item in self[name].value.split(";") if item]

    def library(self, name: str) -> Path:
        """The library of the prefix INFINIOPS_ROOT or INFINIRT_ROOT."""
        file, root = f"lib{name.removesuffix('_ROOT').lower()}.so", self[name]
        if not root.value:
            raise OptionError(f"INFINI=ON needs {name}, the prefix that holds lib/{file}")
        for folder in ("lib", "lib64"):
            if (path := Path(root.value, folder, file)).is_file():
                return path
        raise OptionError(
            f"{name}={root.value} ({root.origin}) has no lib/{file} or lib64/{file}: "
            f"set {name} to the prefix where that is installed now"
        )

    def table(self) -> str:
        return "\n".join(f"{n:<32} {s.value or '-':<40} {s.origin}" for n, s in self.items())

    def notices(self) -> list[str]:
        notices = []
        if self.is_on("USE_PROTOBUF"):
            notices.append("USE_PROTOBUF has no effect: tensors are read and written without it.")
        if not self.is_on("INFINI"):
            reason = self["INFINI"].origin
            notices.append(f"This build runs on the CPU only: INFINI=OFF ({reason}).")
        return notices


def nearest(name: str, cutoff: float = 0.8) -> Option | None:
    """The option of which `name` looks like a misspelling."""
    close = difflib.get_close_matches(name.upper().removeprefix("GRAPHKILN_"), OPTIONS, 1, cutoff)
    return OPTIONS[close[0]] if close else None


def _named(values: Mapping[str, str], origin: str) -> dict[str, Setting]:
    settings = {}
    for name, value in values.items():
        option = OPTIONS.get(name) or _BY_VARIABLE.get(name)
        if not option:
            close = nearest(name, 0.6)
            hint = f"Did you mean {close.name}?" if close else f"There are {', '.join(OPTIONS)}."
            raise OptionError(f"{name} ({origin}) is not an option. {hint}")
        settings[option.name] = Setting(value, origin)
    return settings


def _from_environment(environment: Mapping[str, str]) -> dict[str, Setting]:
    for name in environment.keys() - _BY_VARIABLE.keys() - _NOT_OURS:
        if name.startswith(("GRAPHKILN_", "INF")) and (close := nearest(name)):
            raise OptionError(
                f"{name} (environment) is not an option. Did you mean {close.variable}?"
            )
    return {
        option.name: Setting(environment[variable], f"environment variable {variable}")
        for variable, option in _BY_VARIABLE.items()
        if environment.get(variable)
    }


def _from_profile(name: str, file: str) -> dict[str, Setting]:
    try:
        profiles = tomllib.loads(Path(file).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise OptionError(f'cannot read the profile "{name}" from {file}: {error}') from None
    if not isinstance(profiles.get(name), dict):
        raise OptionError(f'{file} has no profile "{name}"; it has {", ".join(profiles) or "none"}')
    values = {
        key: ";".join(map(str, value)) if isinstance(value, list) else str(value)
        for key, value in profiles[name].items()
    }
    settings = _named(values, f"profile {name}")
    if settings.keys() & {"PROFILE", "PROFILE_FILE"}:
        raise OptionError(f'the profile "{name}" may not name another profile')
    return settings


def _parsed(option: Option, layers: Iterable[Mapping[str, Setting]]) -> Setting:
    found = next((layer[option.name] for layer in layers if option.name in layer), None)
    if not found or not found.value:
        found = Setting(option.default, "default")
    try:
        return Setting(found.value and option.parse(found.value), found.origin)
    except ValueError as expected:
        raise OptionError(
            f"{option.name}={found.value} ({found.origin}) should be {expected}"
        ) from None


def resolve(
    given: Mapping[str, str],
    environment: Mapping[str, str] = os.environ,
    origin: str = "command line",
    recorded: Mapping[str, str] | None = None,
) -> Settings:
    """Finds each value in `given`, else the environment, else the profile, else the default.

    With the values `recorded` by a build, it finds those of an installed package instead, where
    only the run-time options can still change.
    """
    layers = [_named(given, origin), _from_environment(environment)]
    profile, file = (_parsed(OPTIONS[name], layers) for name in ("PROFILE", "PROFILE_FILE"))
    if profile.value:
        layers.append(_from_profile(profile.value, file.value))
    if recorded is not None:
        layers = [{n: s for n, s in layer.items() if OPTIONS[n].at_run_time} for layer in layers]
        layers.append(_named(recorded, "recorded by the build"))
    settings = Settings({name: _parsed(option, layers) for name, option in OPTIONS.items()})

    if not settings["INFINI"].value:
        has_prefix = settings["INFINIOPS_ROOT"].value or settings["INFINIRT_ROOT"].value
        settings["INFINI"] = (
            Setting("ON", "a prefix is given")
            if has_prefix
            else Setting("OFF", "no prefix is given")
        )
    if not settings["INFINIRT_ROOT"].value and settings["INFINIOPS_ROOT"].value:
        settings["INFINIRT_ROOT"] = Setting(settings["INFINIOPS_ROOT"].value, "as INFINIOPS_ROOT")
    if settings.is_on("INFINI"):
        settings.library("INFINIOPS_ROOT")
        settings.library("INFINIRT_ROOT")
    return settings


def split_words(words: Iterable[str]) -> tuple[dict[str, str], list[str]]:
    """Separates the NAME=value words of a command line from the others."""
    given, others = {}, []
    for word in words:
        name, equals, value = word.partition("=")
        if equals and name.isidentifier() and (name.isupper() or nearest(name)):
            given[name] = value
        else:
            others.append(word)
    return given, others
