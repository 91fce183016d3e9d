"""Finds, checks and builds the parts of a recipe.

A part is a class that a recipe names together with its arguments, as `{use: dss, k: 64}` or `{use: my_module:Class}`.
There are five kinds of part: inputs, encoder, objective, planner and evaluator. A part needs no schema, because its
settings are checked against the signature of its class.
"""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from hardneg.miners.errors import InputError, choices

Part = dict[str, Any]  # `use` names the class, and the other keys are its arguments

# Classes are given as import paths, so that a run imports only the libraries that its own parts need.
BUILT_IN = {
    "inputs": {
        "images": "hardneg.experiments.data.images:Images",
        "text": "hardneg.experiments.data.inputs:Texts",
        "clouds": "hardneg.experiments.data.clouds:Clouds",
        "audio-visual": "hardneg.experiments.data.audio_visual:AudioVisual",
    },
    "encoder": {
        "small": "hardneg.models.encoders.images:SmallImageEncoder",
        "timm": "hardneg.models.encoders.images:TimmEncoder",
        "text": "hardneg.models.encoders.text:TextEncoder",
        "minkloc3d": "hardneg.models.encoders.clouds:MinkLoc3D",
        "lvs": "hardneg.models.encoders.audio_visual:AudioVisualEncoder",
    },
    "objective": {
        "infonce": "hardneg.models:InfoNCE",
        "triplet": "hardneg.models:Triplet",
        "pair": "hardneg.models:PairLoss",
        "soft-thresholds": "hardneg.models:SoftThresholds",
    },
    "planner": {
        "random": "hardneg.miners:Random",
        "gps": "hardneg.miners:GPS",
        "dss": "hardneg.miners:DSS",
        "graph": "hardneg.miners:Graph",
        "semi-hard": "hardneg.miners:SemiHard",
        "assignment": "hardneg.miners:Assignment",
    },
    "evaluator": {
        "retrieval": "hardneg.experiments.evaluation.retrieval:Retrieval",
        "places": "hardneg.experiments.evaluation.places:PlaceRecognition",
        "localization": "hardneg.experiments.evaluation.localization:Localization",
        "candidates": "hardneg.experiments.evaluation.candidates:CandidateRanking",
    },
}
# The class from which every part of a kind must derive.
BASES = {
    "inputs": "hardneg.experiments.data.inputs:Inputs",
    "encoder": "torch.nn:Module",
    "objective": "hardneg.models:Objective",
    "planner": "hardneg.miners:Planner",
    "evaluator": "hardneg.experiments.evaluation:Evaluator",
}
_UNKNOWN_KEY = "extra_forbidden"  # pydantic's name for this type of error


class SettingError(InputError):
    """An unknown key, or a value that is wrong whatever the other settings are."""


def find(kind: str, use: Any) -> type:
    """Return the class that a part names.

    Args:
        kind: The kind of part, such as `planner`.
        use: The name of a built-in part, or `module:Class`.

    Raises:
        SettingError: If there is no such class, or if it does not derive from the base class of its kind.
    """
    built_in = BUILT_IN[kind]
    path = built_in.get(str(use), str(use))
    if not _is_import_path(path):
        raise SettingError(
            f"Unknown {kind}.use {use!r}. {choices(str(use), built_in)} Your own is written module:Class."
        )
    part_class = _import(path) if use in built_in else own(path, f"{kind}.use")
    if not (isinstance(part_class, type) and issubclass(part_class, _import(BASES[kind]))):
        raise SettingError(f"{kind}.use: {path} must be a subclass of {BASES[kind].replace(':', '.')}.")
    return part_class


def own(path: str, what: str) -> Any:
    """Import a user's own class or function, from an installed package or the current folder.

    Args:
        path: Its place, as `module:name`.
        what: What an error message calls it, such as `encoder.use`.

    Raises:
        SettingError: If `path` has another form, or cannot be imported.
    """
    if not _is_import_path(path):
        raise SettingError(f"{what} is written module:name, not {path!r}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return _import(path)
    except (ImportError, AttributeError) as error:
        raise SettingError(f"{what}: cannot import {path}: {error}.") from error


def resolve(kind: str, part: Part) -> Part:
    """Check a part against its class's signature, and return it with its defaults written out.

    A default that YAML would not give back as it is, such as a class, stays unwritten.

    Raises:
        SettingError: If the class is not found, or a setting is unknown, missing or of the wrong type.
    """
    settings = _validate(kind, part)
    fields = type(settings).model_fields
    written = set(settings.model_fields_set)
    for name, value in settings:
        is_scalar = isinstance(value, str | int | float | None)
        is_typed = name in fields and fields[name].annotation is not Any
        if is_scalar or (is_typed and isinstance(value, list | tuple | dict)):
            written.add(name)
    return {"use": part["use"]} | settings.model_dump(mode="json", by_alias=True, include=written)


def build(kind: str, part: Part) -> Any:
    """Return a new instance of a part's class, made with the part's settings.

    Raises:
        InputError: If the settings do not fit the class's signature, or if the class itself refuses them.
    """
    settings = _validate(kind, part)
    fields = type(settings).model_fields
    arguments = {}
    for name, value in settings:
        # A setting without a field is one that the class takes through **kwargs.
        argument = str(fields[name].alias) if name in fields else name
        arguments[argument] = value
    try:
        return find(kind, part["use"])(**arguments)
    except InputError as error:
        raise InputError(f"{kind} ({part['use']}): {error}") from error


def explain(error: ValidationError, known: list[str], section: str = "") -> InputError:
    """Turn pydantic's list of problems into one short error that names the key.

    An unknown key is reported first, because a misspelt key may be the cause of the other problems.

    Args:
        error: What pydantic raised.
        known: The dotted keys that exist.
        section: The dotted key of the settings that were validated, if they are not the top level.

    Returns:
        The error, for the caller to raise.
    """
    problem = min(error.errors(), key=lambda problem: problem["type"] != _UNKNOWN_KEY)
    path = [name for name in (section, *map(str, problem["loc"])) if name]
    if problem["type"] == _UNKNOWN_KEY:
        key = ".".join(path)
        siblings = [other for other in known if other.split(".")[:-1] == path[:-1]]
        hint = _other_planners_hint(path[-1]) if section == "planner" else ""
        return SettingError(f"Unknown key {key}.{hint or ' ' + choices(key, siblings)}")

    while len(path) > 1 and ".".join(path) not in known:  # pydantic appends the names of a union's members
        path.pop()
    key = ".".join(path)
    full_depth = len(problem["loc"]) + (1 if section else 0)
    if problem["type"] == "missing" and len(path) == full_depth:
        return SettingError(f"{key} is required.")
    return SettingError(f"{key}: {problem['msg']}, not {problem['input']!r}.")


def with_nones(settings: dict[str, Any], optional: list[str]) -> dict[str, Any]:
    """Return `settings` with None in place of the word `none`, in any letter case, for the `optional` keys.

    Other keys keep the word, because for some of them, such as `augmentation`, it is one of the choices.
    """
    converted = dict(settings)
    for key, value in settings.items():
        if key in optional and str(value).lower() == "none":
            converted[key] = None
    return converted


def _other_planners_hint(setting: str) -> str:
    """Return a sentence to append that names the built-in planners with this setting, or "" if there are none."""
    owners = []
    for name in sorted(BUILT_IN["planner"]):
        parameters = _parameters(find("planner", name), "planner")
        if any(parameter.name == setting for parameter in parameters):
            owners.append(f"planner.use={name}")
    if not owners:
        return ""
    return f" planner.{setting} is a setting of {' or '.join(owners)}."


def _validate(kind: str, part: Part) -> BaseModel:
    """Check a part's settings with a pydantic model that is made from its class's signature."""
    parameters = _parameters(find(kind, part.get("use")), kind)
    variadic = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
    named = [parameter for parameter in parameters if parameter.kind not in variadic]
    takes_any_key = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)

    # The prefix keeps the fields' names from clashing with pydantic's own. The alias is the real name.
    fields: dict[str, Any] = {f"setting_{parameter.name}": _field(parameter) for parameter in named}
    config = ConfigDict(extra="allow" if takes_any_key else "forbid", arbitrary_types_allowed=True, allow_inf_nan=False)

    given = {key: value for key, value in part.items() if key != "use"}
    given = with_nones(given, [parameter.name for parameter in named if _is_optional(parameter)])
    try:
        return create_model("Settings", __config__=config, **fields).model_validate(given)
    except ValidationError as error:
        raise explain(error, [f"{kind}.{parameter.name}" for parameter in named], kind) from error


def _parameters(part_class: Any, kind: str) -> list[inspect.Parameter]:
    """Return the parameters of a class's constructor, without `self`."""
    if part_class.__init__ is _import(BASES[kind]).__init__:
        return []
    try:
        signature = inspect.signature(part_class.__init__, eval_str=True)
    except NameError:  # an annotation that only a type checker can resolve
        signature = inspect.signature(part_class.__init__)
    return list(signature.parameters.values())[1:]


def _field(parameter: inspect.Parameter) -> tuple[Any, Any]:
    """Return the type and the pydantic field that stand for a constructor's parameter."""
    is_untyped = parameter.annotation is parameter.empty or isinstance(parameter.annotation, str)
    annotation = Any if is_untyped else parameter.annotation
    default = ... if parameter.default is parameter.empty else parameter.default  # `...` means required
    return annotation, Field(default, alias=parameter.name)


def _is_optional(parameter: inspect.Parameter) -> bool:
    return parameter.default is None or type(None) in get_args(parameter.annotation)


def _is_import_path(text: str) -> bool:
    """Return True if `text` has the form `package.module:name`."""
    names = text.replace(":", ".", 1).split(".")
    return ":" in text and all(name.isidentifier() for name in names)


def _import(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)
