"""Parts are classes that a recipe names, as `{use: dss, k: 64}` or `{use: my_module:Class}`."""

import inspect
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, create_model

from hardneg.miners.errors import InputError, choices

Part = dict[str, Any]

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
BASES = {
    "inputs": "hardneg.experiments.data.inputs:Inputs",
    "encoder": "torch.nn:Module",
    "objective": "hardneg.models:Objective",
    "planner": "hardneg.miners:Planner",
    "evaluator": "hardneg.experiments.evaluation:Evaluator",
}


class SettingError(InputError):
    """An unknown key, or a value that is wrong whatever the others are."""


def find(kind: str, use: Any) -> type:
    """The class that `use` names."""
    path = BUILT_IN[kind].get(str(use), str(use))
    if not _is_path(path):
        raise SettingError(
            f"Unknown {kind}.use {use!r}. {choices(str(use), BUILT_IN[kind])} Your own is written module:Class."
        )
    found = _imported(path) if use in BUILT_IN[kind] else own(path, f"{kind}.use")
    if not (isinstance(found, type) and issubclass(found, _imported(BASES[kind]))):
        raise SettingError(f"{kind}.use: {path} must be a subclass of {BASES[kind].replace(':', '.')}.")
    return found


def own(path: str, what: str) -> Any:
    """A user's `module:name`, from the current folder or an installed package."""
    if not _is_path(path):
        raise SettingError(f"{what} is written module:name, not {path!r}.")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return _imported(path)
    except (ImportError, AttributeError) as error:
        raise SettingError(f"{what}: cannot import {path}: {error}.") from error


def resolve(kind: str, part: Part) -> Part:
    """Check a part against its class's signature, and write out its defaults."""
    settings = _settings(kind, part)
    fields, names = type(settings).model_fields, set(settings.model_fields_set)
    for name, value in settings:  # a default that YAML would not give back as it is, such as a class, stays unwritten
        typed = name in fields and fields[name].annotation is not Any
        if isinstance(value, str | int | float | None) or (typed and isinstance(value, list | tuple | dict)):
            names.add(name)
    return {"use": part["use"]} | settings.model_dump(mode="json", by_alias=True, include=names)


def build(kind: str, part: Part) -> Any:
    settings = _settings(kind, part)
    fields = type(settings).model_fields
    arguments = {str(fields[name].alias) if name in fields else name: value for name, value in settings}
    try:
        return find(kind, part["use"])(**arguments)
    except InputError as error:
        raise InputError(f"{kind} ({part['use']}): {error}") from error


def explain(error: ValidationError, known: list[str], section: str = "") -> InputError:
    """The first complaint, an unknown key if there is one, as one sentence. `known` are the dotted keys."""
    problem = min(error.errors(), key=lambda problem: problem["type"] != "extra_forbidden")
    steps = [step for step in (section, *map(str, problem["loc"])) if step]
    if problem["type"] == "extra_forbidden":
        beside = [key for key in known if key.split(".")[:-1] == steps[:-1]]
        return SettingError(f"Unknown key {'.'.join(steps)}. {choices('.'.join(steps), beside)}")
    while len(steps) > 1 and ".".join(steps) not in known:  # drop the names of a union's members
        steps.pop()
    if problem["type"] == "missing" and len(steps) == len(problem["loc"]) + bool(section):
        return SettingError(f"{'.'.join(steps)} is required.")
    return SettingError(f"{'.'.join(steps)}: {problem['msg']}, not {problem['input']!r}.")


def with_nones(settings: dict[str, Any], optional: list[str]) -> dict[str, Any]:
    """The word `none` means no value for the optional keys. For others, such as `augmentation`, it is a choice."""
    return {key: None if key in optional and str(value).lower() == "none" else value for key, value in settings.items()}


def _parameters(found: Any, kind: str) -> list[inspect.Parameter]:
    if found.__init__ is _imported(BASES[kind]).__init__:
        return []
    try:
        return list(inspect.signature(found.__init__, eval_str=True).parameters.values())[1:]
    except NameError:  # an annotation that only a type checker can resolve
        return list(inspect.signature(found.__init__).parameters.values())[1:]


def _is_path(text: str) -> bool:
    return ":" in text and all(word.isidentifier() for word in text.replace(":", ".", 1).split("."))


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def _settings(kind: str, part: Part) -> BaseModel:
    found = find(kind, part.get("use"))
    parameters = _parameters(found, kind)
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    fields: dict[str, Any] = {
        f"setting_{p.name}": (  # under a name that cannot clash with pydantic's own
            Any if p.annotation is p.empty or isinstance(p.annotation, str) else p.annotation,
            Field(... if p.default is p.empty else p.default, alias=p.name),
        )
        for p in named
    }
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    config = ConfigDict(extra="allow" if open_ended else "forbid", arbitrary_types_allowed=True, allow_inf_nan=False)
    try:
        given = {key: value for key, value in part.items() if key != "use"}
        given = with_nones(given, [p.name for p in named if p.default is None or type(None) in get_args(p.annotation)])
        return create_model("Settings", __config__=config, **fields).model_validate(given)
    except ValidationError as error:
        raise explain(error, [f"{kind}.{p.name}" for p in named], kind) from error
