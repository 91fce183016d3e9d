"""A recipe: every setting of a run, typed."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from hardneg.experiments import parts
from hardneg.experiments.parts import Part
from hardneg.miners import InputError


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


class Data(Section):
    manifest: str | None = None
    columns: dict[str, str] = {}
    holdout: str = "auto"
    val_share: float = Field(default=0.1, gt=0, lt=0.5)
    test_share: float = Field(default=0.1, gt=0, lt=0.5)
    split_seed: int = Field(default=0, ge=0)
    positive_within: float = Field(default=0, ge=0)
    negative_beyond: float | None = Field(default=None, ge=0)
    slices: list[str] | None = None


class Optimizer(Section):
    name: Literal["adamw", "adam"] = "adamw"
    lr: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    warmup: float = Field(default=0.025, ge=0, lt=1)
    decay: Literal["cosine", "none"] = "cosine"
    clip_value: float | None = Field(default=None, gt=0)


class Hardware(Section):
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    loader_workers: int | None = Field(default=None, ge=0)
    cpus_per_worker: int | None = Field(default=None, ge=1)
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1)
    autoscaling: bool = False


class Recipe(Section):
    """docs/recipes.md explains each key."""

    name: str = Field(default="run", pattern=r"^\w[\w .-]*$")
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: int = Field(default=10, ge=1)
    batch_size: int = Field(default=128, ge=2)
    data: Data = Data()
    inputs: Part = {"use": "images"}
    encoder: Part = {"use": "small"}
    shared_encoder: bool = True
    objective: Part = {"use": "infonce"}
    planner: Part = {"use": "dss"}
    evaluator: Part = {"use": "retrieval"}
    optimizer: Optimizer = Optimizer()
    hardware: Hardware = Hardware()
    baseline: dict[str, Any] = {"planner.use": "random"}

    @classmethod
    def resolve(cls, settings: dict[str, Any]) -> "Recipe":
        """Check every key and part, and fill in the defaults."""
        try:
            recipe = cls.model_validate(settings)
        except ValidationError as error:
            sections = {name: field.default for name, field in cls.model_fields.items()}
            inner = [f"{name}.{key}" for name, s in sections.items() if isinstance(s, Section) for key, _ in s]
            raise parts.explain(error, [*sections, *inner]) from error
        resolved = {kind: parts.resolve(kind, getattr(recipe, kind)) for kind in parts.BUILT_IN}
        recipe = recipe.model_copy(update=resolved)
        for kind in ("objective", "planner", "evaluator"):
            recipe.build(kind)
        takes = getattr(parts.find("encoder", recipe.encoder["use"]), "modality", None)
        gives = recipe.build("inputs").modality
        if takes and gives and takes != gives:
            raise InputError(
                f"The encoder {recipe.encoder['use']} takes {takes}, but the inputs are {gives}. "
                f"Set inputs.use={takes}, or choose another encoder."
            )
        return recipe

    def build(self, kind: str) -> Any:
        return parts.build(kind, getattr(self, kind))

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key."""
        return flatten(self.model_dump(mode="json"))


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings by dotted key. `baseline`, which is itself a set of overrides, stays whole."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and value and f"{prefix}{key}" != "baseline":
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat
