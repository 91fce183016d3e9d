"""A recipe: every setting of a run, with its type, its range and its default."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from hardneg.experiments.config import parts
from hardneg.experiments.config.parts import Part
from hardneg.experiments.io import limits
from hardneg.miners import InputError

BUILT_IN_DATA = "builtin:"  # begins the `data.manifest` of a data set that hardneg makes itself

Precision = Literal["auto", "fp32", "bf16", "fp16"]


class Section(BaseModel):
    """A group of settings. It is immutable, refuses unknown keys, and reads `none` as None for an optional key."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _read_none(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        optional = [name for name, field in cls.model_fields.items() if field.default is None]
        return parts.with_nones(given, optional)


class DataSettings(Section):
    """The `data.*` keys: which table to read, how to split it, and which of its pairs are negatives.

    docs/own-data.md has the full rules. Where a key is `auto`, a table that could be misread is refused.

    Attributes:
        manifest: The path of the table, or `builtin:NAME`.
        columns: Maps hardneg's column names to the table's own, as in `{query: question}`.
        input_format: `manifest` takes each cell as it is, and leaves out titles and listed negatives.
        labels: What a column of a few values beside pairs holds. With `identities` every row is a match. With
            `grades` only the rows above 0 are, which `mine` reads and `train` does not.
        na_labels: Whether labels such as `NA` and `null` stand for no label (`missing`), or are `real` labels.
        holdout: The unit that may not cross splits: `label`, `place`, a column's name, or `none`. `auto` is the
            label if there is one, else the place, else nothing.
        val_share: The share of the training rows that become validation rows, if the table has none.
        test_share: The same for test rows.
        split_seed: Decides those splits. The training seed never does.
        positive_within: Rows at one site that lie within this many metres of each other are positives.
        negative_beyond: Only rows further apart than this many metres are negatives. Pairs between the two radii are
            unknown. If neither radius is set, this one is 25 metres.
        slices: The columns by which the metrics are broken down. By default, each of the user's own columns that has
            2 to 20 values.
        verdicts: The path of a table of reviewed pairs. A verdict outranks every other rule.
        otherwise: What a pair is if no rule decides it. With `unknown`, only reviewed pairs are negatives.
    """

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
    """The `optimizer.*` keys: the optimiser, and the schedule of its learning rate.

    Attributes:
        name: `adamw`, or `adam`, which couples the weight decay to the gradient.
        lr: The learning rate at the end of the warm-up.
        weight_decay: The strength of the weight decay.
        weight_decay_on: `weights` decays matrices and kernels only. `all` also decays biases, norms and the
            temperature.
        warmup: The share of the run over which the learning rate rises.
        decay: How the rate falls afterwards: along a `cosine`, in one `step` to a tenth, or not at all.
        step_at: The share of the run after which `decay=step` lowers the rate.
        clip_value: If set, each entry of the gradient is clipped to this magnitude.
    """

    name: Literal["adamw", "adam"] = "adamw"
    lr: float = Field(default=1e-3, gt=0)
    weight_decay: float = Field(default=0.01, ge=0)
    weight_decay_on: Literal["weights", "all"] = "weights"
    warmup: float = Field(default=0.025, ge=0, lt=1)
    decay: Literal["cosine", "step", "none"] = "cosine"
    step_at: float = Field(default=0.75, gt=0, lt=1)
    clip_value: float | None = Field(default=None, gt=0)


class BatchGrowth(Section):
    """The `growth.*` keys: MinkLoc3D's rule for growing the batch.

    A triplet is active while its loss is above zero. Once too few are active, a larger batch holds harder ones.

    Attributes:
        below: The batch grows after an epoch in which a smaller share of the triplets was active.
        factor: The batch size is multiplied by this.
        limit: The batch does not grow beyond this size.
    """

    below: float = Field(default=0.7, gt=0, le=1)
    factor: float = Field(default=1.4, gt=1)
    limit: int = Field(default=256, ge=2, le=limits.BATCH)

    def next(self, batch_size: int, active: float) -> int:
        """Return the next epoch's batch size, from this epoch's `batch_size` and its share of `active` triplets."""
        if active < self.below:
            grown = min(int(batch_size * self.factor), self.limit)
            return max(batch_size, grown)  # a batch that began above the limit does not shrink
        return batch_size


class HardwareSettings(Section):
    """The `hardware.*` keys: what a run computes on. They may change when it is resumed.

    Attributes:
        precision: What the encoders compute in. `auto` is bf16 if every worker's GPU has it, else fp16, and fp32 on
            CPUs. The loss is always fp32.
        loader_workers: How many threads read and augment batches ahead. By default, up to 8 on a GPU and 0 on a CPU.
        cpus_per_worker: By default, as many as fit, and at most 8 on a cluster that hardneg joined.
        gpus_per_worker: By default, 1 if the cluster has GPUs. 0 trains on CPUs, and 0.5 puts two workers on a GPU.
        autoscaling: Whether to wait for the cluster to grow. If False, a request that the live nodes cannot hold is
            refused at once.
        collective_timeout: How many seconds a worker waits for the others.
    """

    precision: Precision = "auto"
    loader_workers: int | None = Field(default=None, ge=0)
    cpus_per_worker: int | None = Field(default=None, ge=1)
    gpus_per_worker: float | None = Field(default=None, ge=0, le=1)
    autoscaling: bool = False
    collective_timeout: int = Field(default=1800, ge=1, le=10**7)


class Recipe(Section):
    """Every setting of a run. Make one with `Recipe.resolve`, which also checks the parts.

    Attributes:
        name: Names the run's folder, unless `--out` does.
        seed: Decides the first weights, the batches and the augmentation.
        epochs: How many epochs to train for.
        batch_size: The rows in a batch, over all workers together.
        checkpoint_every: The steps between checkpoints within an epoch. None is about every five minutes.
        data: The table, its splits, and the rules for its pairs.
        inputs: The part that turns the table's cells into an encoder's batches.
        encoder: The part that turns a batch into embeddings.
        shared_encoder: False gives the references an encoder of their own.
        objective: The part that computes the loss.
        planner: The part that decides which rows share a batch.
        evaluator: The part that scores held-out rows. Its first metric picks the best epoch.
        growth: How the batch grows. None keeps its size.
        optimizer: The optimiser and its learning rate.
        hardware: The precision, and what each worker gets.
        baseline: The overrides, by dotted key, that turn mining off. `hardneg compare` runs them beside the recipe.
    """

    name: str = Field(default="run", pattern=r"^\w[\w .-]*$")
    seed: int = Field(default=0, ge=0, lt=2**63)
    epochs: int = Field(default=10, ge=1, le=limits.EPOCHS)
    batch_size: int = Field(default=128, ge=2, le=limits.BATCH)
    checkpoint_every: int | None = Field(default=None, ge=1)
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
        """Check nested `settings`, and return them as a recipe with every default filled in, the parts' too.

        Raises:
            SettingError: If a key is unknown, or a value is wrong in itself.
            InputError: If the settings do not fit each other.
        """
        try:
            recipe = cls.model_validate(settings)
        except ValidationError as error:
            raise parts.explain(error, cls._known_keys()) from error
        resolved_parts = {kind: parts.resolve(kind, getattr(recipe, kind)) for kind in parts.BUILT_IN}
        recipe = recipe.model_copy(update=resolved_parts)
        recipe._check_compatibility()
        return recipe

    def build(self, kind: str) -> Any:
        """Return a new instance of the part of this `kind`, such as `planner`.

        The inputs are fitted to the encoder, since a pretrained model brings its own preprocessing.
        """
        part = parts.build(kind, getattr(self, kind))
        if kind == "inputs":
            return part.fitted_to(parts.find("encoder", self.encoder["use"]), self.encoder)
        return part

    def flat(self) -> dict[str, Any]:
        """Return the settings by dotted key."""
        return flatten(self.model_dump(mode="json"))

    @classmethod
    def _known_keys(cls) -> list[str]:
        """Return every dotted key, except for the parts' settings, which depend on their classes."""
        defaults = {name: field.default for name, field in cls.model_fields.items()}
        defaults["growth"] = BatchGrowth()  # its default is None, which shows no keys
        keys = list(defaults)
        for name, default in defaults.items():
            if isinstance(default, Section):
                keys += [f"{name}.{key}" for key in type(default).model_fields]
        return keys

    def _check_compatibility(self) -> None:
        """Raise `InputError` if settings that are each valid cannot work together."""
        objective = self.build("objective")
        planner = self.build("planner")
        evaluator = self.build("evaluator")
        # The encoder is not built, because that may download a model.
        encoder_modality = getattr(parts.find("encoder", self.encoder["use"]), "modality", None)
        input_modality = parts.build("inputs", self.inputs).modality
        if encoder_modality and input_modality and encoder_modality != input_modality:
            raise InputError(
                f"The encoder {self.encoder['use']} takes {encoder_modality}, but the inputs are {input_modality}. "
                f"Set inputs.use={encoder_modality}, or choose another encoder."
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


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return nested `settings` by dotted key, with `prefix` before each key.

    An empty mapping stays a value. So does `baseline`, which is itself a set of overrides by dotted key.
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        dotted_key = f"{prefix}{key}"
        if isinstance(value, dict) and value and dotted_key != "baseline":
            flat |= flatten(value, f"{dotted_key}.")
        else:
            flat[dotted_key] = value
    return flat
