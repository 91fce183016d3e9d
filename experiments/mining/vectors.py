"""Vectors on the disk: the user's own, or a model's, which are cached."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from hardneg.experiments import limits, trained
from hardneg.experiments.data.dataset import Dataset
from hardneg.experiments.data.views import Progress, View
from hardneg.experiments.mining.source import Source
from hardneg.experiments.runs import read_json
from hardneg.experiments.storage import Storage, replacing
from hardneg.experiments.training.model import Model
from hardneg.miners import InputError
from hardneg.miners.peers import Peers

CHUNK = 2048  # items that are embedded and cached together
BYTES_AT_ONCE = 1 << 25

Spread = Callable[[Callable[..., Any], tuple[Any, ...], Iterable[Any]], Iterator[Any]]


def in_process(make: Callable[..., Any], arguments: tuple[Any, ...], tasks: Iterable[Any]) -> Iterator[Any]:
    """The simplest `Spread`: `make(*arguments)` gives a worker, which does each task. Results keep their order."""
    worker = None
    for task in tasks:
        worker = worker or make(*arguments)
        yield worker(task)


@dataclass(frozen=True)
class Rows:
    """Row i is the vector at `places[i]` of the files, end to end. A file is mapped only while it is read."""

    files: list[Path]
    sizes: list[int]
    places: np.ndarray

    @classmethod
    def of(cls, files: list[Path], places: np.ndarray) -> Rows:
        return cls(files, [len(mapped(file)) for file in files], places)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, rows: Any) -> np.ndarray:
        places, starts, first = self.places[rows], np.cumsum([0, *self.sizes]), mapped(self.files[0])
        found = np.zeros((len(places), first.shape[1]), np.float64 if first.itemsize == 8 else np.float32)
        order, step = np.argsort(places, kind="stable"), max(1, BYTES_AT_ONCE // first[0].nbytes)
        ends = np.searchsorted(places[order], starts)
        for number in np.flatnonzero(np.diff(ends)):
            for start in range(ends[number], ends[number + 1], step):
                at = order[start : min(start + step, ends[number + 1])]
                found[at] = mapped(self.files[number])[places[at] - starts[number]]
        return found

    def digest(self, data: Dataset, rows: np.ndarray) -> str:
        """A hash of these rows' vectors, which must be finite."""
        digest = hashlib.sha256()
        for block in np.array_split(rows, 1 + len(rows) * self[:1].nbytes // BYTES_AT_ONCE):
            if not (finite := np.isfinite(vectors := self[block]).all(axis=1)).all():
                file = self.files[np.searchsorted(np.cumsum(self.sizes), self.places[block[~finite][0]], "right")]
                raise data.manifest.error(block[~finite][0], f"its vector in {file} holds NaN or infinity.")
            digest.update(vectors.data)
        return digest.hexdigest()[:16]


def mapped(path: Path) -> np.ndarray:
    try:
        array = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is not a whole .npy file of numbers. Write it with numpy.save.") from error
    if array.ndim != 2 or not array.size or array.dtype.kind not in "fiu":
        raise InputError(f"{path} must hold one vector of numbers per row, not {array.dtype} of shape {array.shape}.")
    if array.shape[1] > limits.WIDTH:
        raise InputError(f"{path} has vectors of {array.shape[1]:,} numbers, and the limit is {limits.WIDTH:,}.")
    return array


def provenance(queries: str) -> dict[str, Any]:
    """The record that `hardneg embed` left beside these vectors, if it wrote them."""
    path = Path(queries)
    if path.name not in trained.VECTORS.values() or not path.with_name(trained.RECORD).is_file():
        return {}
    return read_json(Storage(path.parent), trained.RECORD, trained.FORMAT)


def given(source: Source, files: list[str], corpus: str | None) -> list[Rows]:
    """For each view, a vector for each of the file's rows, or for each of the pairs that it was converted to."""
    manifest, origins, views = source.data.manifest, source.converted.origins, list[Rows]()
    paths = [Path(name) for name in [*files, corpus] if name]
    if len({mapped(path).shape[1] for path in paths}) > 1:
        raise InputError(
            "The vectors differ in width: " + ", ".join(f"{mapped(p).shape[1]} in {p}" for p in paths) + "."
        )
    if corpus and (count := len(mapped(paths[-1]))) != len(manifest) - source.own:
        raise InputError(f"{corpus} has {count:,} vectors, but the corpus has {len(manifest) - source.own:,} rows.")
    for path in paths[: len(files)]:
        count, ids = len(mapped(path)), provenance(str(path)).get("ids")
        if count not in (source.own, source.converted.records):
            raise InputError(f"{path} has {count:,} vectors, but {manifest.source} has {source.own:,} rows.")
        if ids and len(ids) == count == source.own:
            problem = f"{path} has another row's vector in its place, by {trained.RECORD}. Embed this manifest again."
            manifest.refuse(manifest.column("id")[:count] != np.array(ids, object), problem)
        places = np.arange(count) if count == source.own else origins
        if count < source.own and len(views):
            raise InputError(f"{path} has {count:,} vectors, but {manifest.source} has {source.own:,} positives.")
        views.append(
            Rows.of([path, *paths[len(files) :]], np.r_[places, count + np.arange(len(manifest) - source.own)])
        )
    return views


def fingerprint(model: Model) -> str:
    """Of all that decides the vectors, apart from the items."""
    tokenizer = getattr(getattr(model.towers.encoder, "tokenizer", None), "backend_tokenizer", None)
    encoder = {key: value for key, value in model.recipe.encoder.items() if key != "name"}
    described = [encoder, repr(model.inputs), repr(model.towers), getattr(model.towers.encoder, "pooling", None)]
    digest = hashlib.sha256(json.dumps([described, tokenizer and sorted(tokenizer.get_vocab().items())]).encode())
    for weights in model.towers.state_dict().values():
        digest.update(weights.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy())
    return digest.hexdigest()[:16]


class Embedder:
    def __init__(self, model: Model) -> None:
        model.peers = Peers.alone()
        self.model = model.to(model.peers.device)

    def __call__(self, data: Dataset) -> np.ndarray:
        vectors = self.model.embed_share(data)[0]
        if vectors.ndim != 2:
            raise InputError("This model gives a map for each query, and mining needs one vector.")
        return vectors.cpu().numpy()


def embedded(source: Source, model: Model, cache: Path, spread: Spread, progress: Progress) -> list[Rows]:
    """Each distinct item of the training rows is embedded once. Chunks are named by the model and their items."""
    data, name, views, missing = source.data, fingerprint(model), [], {}
    needs = [source.anchors, source.candidates]
    for view, rows in zip(data.views, needs if data.references else [np.union1d(*needs)], strict=True):
        _, firsts, place = np.unique(view.index[rows], return_index=True, return_inverse=True)
        items, places, files = rows[firsts], np.full(len(data), -1), []
        places[rows] = place
        for chunk in np.split(items, range(CHUNK, len(items), CHUNK)):
            keys = (view.content[chunk] if source.inputs.files else view.values[view.index[chunk]]).tolist()
            files.append(cache / f"{hashlib.sha256(json.dumps([name, view.side, keys]).encode()).hexdigest()[:32]}.npy")
            if not _holds(files[-1], len(chunk)):
                missing[files[-1]] = view, chunk
        views.append((files, places))
    tasks = (_alone(data, *chunk) for chunk in missing.values())
    for done, (file, vectors) in enumerate(zip(missing, spread(Embedder, (model,), tasks), strict=True), 1):
        with replacing(file) as scratch, scratch.open("wb") as out:
            np.save(out, vectors)
        progress("embedding", done, len(missing))
    return [Rows.of(*view) for view in views]


def _holds(file: Path, count: int) -> bool:
    try:
        return len(mapped(file)) == count
    except InputError:
        return False


def _alone(data: Dataset, view: View, rows: np.ndarray) -> Dataset:
    """These rows of one view, without the others' items, to be sent to a worker."""
    part = View(view.side, view.values[view.index[rows]], np.arange(len(rows)), view.content[rows], view.decoded)
    return Dataset(data.manifest[rows], part, None)
