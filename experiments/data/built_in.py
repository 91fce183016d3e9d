"""Data sets that are made from installed packages, named as `data.manifest: builtin:earth`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd

from hardneg.experiments.data.earth import earth
from hardneg.experiments.data.glyphs import glyphs
from hardneg.experiments.data.images import Images
from hardneg.experiments.data.inputs import Inputs
from hardneg.miners.errors import InputError, choices

Made = tuple[pd.DataFrame, Sequence[Any]]  # a manifest's table, and the pictures of each view

MAKERS: dict[str, Callable[[Images], Made]] = {
    "builtin:earth": partial(earth, stride=16),
    "builtin:earth-dense": partial(earth, stride=8),
    "builtin:glyphs": glyphs,
}


def make(name: str, inputs: Inputs) -> Made:
    if name not in MAKERS:
        raise InputError(f"Unknown data.manifest {name!r}. {choices(name, MAKERS)}")
    if not isinstance(inputs, Images):
        raise InputError(f"{name} holds pictures. Set inputs.use=images, or another data.manifest.")
    return MAKERS[name](inputs)
