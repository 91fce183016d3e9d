"""A recipe: every setting of a run, typed."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hardneg.experiments.config import parts
from hardneg.experiments.config.parts import Part
from hardneg.experiments.io import limits
from hardneg.miners import InputError

BUILT_IN_DATA = "builtin:"  # begins the `data.manifest` of a data set that hardneg makes itself

Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_none(cls, given: Any) -> Any:
        optional = [name for name, field in cls.model_fields.items() if field.default is None]
        return parts.with_nones(given, optional) if isinstance(given, dict) else given


class DataSettings(Section):
    manifest: str | None = None
    columns: dict[str, str] = {}
    input_format: Literal["auto", "manifest"] = "auto"
    labels: Literal["auto", "identities", "grades"] = "auto"
    na_labels: Literal["auto", "missing", "real"] = "auto"
    holdout: str = "auto"
    val_share: float = Field(default=0.1, gt=0, lt=0.5)
    test_share: float = Field(default=0.1, gt=0, lt=0.5)
    split_seed: int = Field(default=0, ge=0)
    positive_within: float = Field(default=0, ge=0)
    negative_beyond: float | None = Field(default=None, ge=0)
    slices: list[str] | None = None
    verdicts: str | None = None
    otherwise: Literal["negative", "unknown"] = "negative"


class OptimizerSettings(Section):
    name: Literal["adamw", "adam"] = "adamw"
    lr: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    weight_decay_on: Literal["weights", "all"] = "weights"
    warmup: float = Field(default=0.025, ge=0, lt=1)
    decay: Literal["cosine", "step", "none"] = "cosine"
    step_at: float = Field(default=0.75, gt=0, lt=1)
    clip_value: float | None = Field(default=None, gt=0)


class BatchGrowth(Section):
    """MinkLoc3D's rule: once too few triplets are active, a larger batch holds harder ones."""

    below: float = Field(default=0.7, gt=0, le=1)
    factor: float = Field(default=1.4, gt=1)
    limit: int = Field(default=256, ge=2, le=limits.BATCH)

    def next(self, batch_size: int, active: float) -> int:
        grown = min(int(batch_size * self.factor), self.limit)
        return max(batch_size, grown) if active < self.below else batch_size


class HardwareSettings(Section):
    precision: Precision = "auto"
    loader_workers: int | None = Field(default=None, ge=0)
    cpus_per_worker: int | None = Field(default=None, ge=1)
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1)
    autoscaling: bool = False
    collective_timeout: int = Field(default=1800, ge=1, le=10**7)  # seconds


class Recipe(Section):
    """docs/recipes.md explains each key."""

    name: str = Field(default="run", pattern=r"^\w[\w .-]*$")
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: int = Field(default=10, ge=1, le=limits.EPOCHS)
    batch_size: int = Field(default=128, ge=2, le=limits.BATCH)
    checkpoint_every: int | None = Field(default=None, ge=1)  # steps. None is about every five minutes
    data: DataSettings = DataSettings()
    inputs: Part = {"use": "images"}
    encoder: Part = {"use": "small"}
    shared_encoder: bool = True
    objective: Part = {"use": "infonce"}
    planner: Part = {"use": "graph"}
    evaluator: Part = {"use": "retrieval"}
    growth: BatchGrowth | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    hardware: HardwareSettings = HardwareSettings()
    baseline: dict[str, Any] = {"planner.use": "random"}

    @classmethod
    def resolve(cls, settings: dict[str, Any]) -> Recipe:
        """Check every key and part, and fill in the defaults."""
        try:
            recipe = cls.model_validate(settings)
        except ValidationError as error:
            sections = {name: field.default for name, field in cls.model_fields.items()} | {"growth": BatchGrowth()}
            inner = [f"{name}.{key}" for name, s in sections.items() if isinstance(s, Section) for key, _ in s]
            raise parts.explain(error, [*sections, *inner]) from error
        resolved = {kind: parts.resolve(kind, getattr(recipe, kind)) for kind in parts.BUILT_IN}
        recipe = recipe.model_copy(update=resolved)
        recipe._refuse_misfits()
        return recipe

    def _refuse_misfits(self) -> None:
        objective, planner, evaluator = (self.build(kind) for kind in ("objective", "planner", "evaluator"))
        takes, gives = (
            getattr(parts.find("encoder", self.encoder["use"]), "modality", None),
            parts.build("inputs", self.inputs).modality,
        )
        if takes and gives and takes != gives:
            raise InputError(
                f"The encoder {self.encoder['use']} takes {takes}, but the inputs are {gives}. "
                f"Set inputs.use={takes}, or choose another encoder."
            )
        if self.growth and not objective.counts_active:
            raise InputError(
                f"growth follows active triplets, which {self.objective['use']} has none of. Set growth=null."
            )
        if objective.takes_maps != evaluator.takes_maps:
            raise InputError(
                f"Of the objective {self.objective['use']} and the evaluator {self.evaluator['use']}, one takes a map "
                "for each query and the other a vector. soft-thresholds goes with localization."
            )
        if objective.takes_maps and planner.first_refresh():
            raise InputError(f"The planner {self.planner['use']} searches vectors, not maps. Set planner.use=random.")
        if self.data.otherwise == "unknown" and not self.data.verdicts:
            raise InputError(
                "With data.otherwise=unknown only reviewed pairs are negatives, so give data.verdicts=FILE."
            )

    def build(self, kind: str) -> Any:
        part = parts.build(kind, getattr(self, kind))
        if kind == "inputs":
            return part.fitted_to(parts.find("encoder", self.encoder["use"]), self.encoder)
        return part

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
