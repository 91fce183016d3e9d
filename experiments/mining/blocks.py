"""Searches a problem's anchors in blocks, each of which is kept until the output is written."""

import hashlib
import json
import zipfile
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from hardneg import __version__
from hardneg.experiments.data.views import Progress
from hardneg.experiments.io.storage import replacing
from hardneg.experiments.mining.executor import Executor
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.miners.distributed import WorkerGroup
from hardneg.miners.negatives.joint_selection import select_jointly
from hardneg.miners.negatives.miner import AnchorBlock, Anchors, MinedNegatives, NegativeMiner, candidates_for
from hardneg.miners.negatives.positive_scores import nearest_positives
from hardneg.miners.search.approximate import SAMPLE, sampled_recall


class SearchWorker:
    """A worker. It builds its index when the first block comes."""

    def __init__(self, *arguments: Any) -> None:
        self.miner = NegativeMiner(*arguments, device=WorkerGroup.single().device)  # type: ignore[misc]

    def __call__(self, block: AnchorBlock) -> MinedNegatives:
        return self.miner.search(block)


class BlockSearch:
    def __init__(self, problem: MiningInputs, folder: Path) -> None:
        order, source, table = problem.order, problem.source, problem.table
        self.positives, scores = nearest_positives(table, problem.relations, source.anchors, source.candidates)
        self.anchors, self.candidate_set = (
            Anchors(source.anchors, table.queries, scores),
            candidates_for(problem.relations, source.candidates, order.selection),
        )
        self.arguments = (
            order.selection,
            self.candidate_set,
            table.references[self.candidate_set.rows],
            table.metric,
            order.index,
        )
        self.miner = NegativeMiner(*self.arguments, device=WorkerGroup.single().device)

        settings = [asdict(order.selection), order.metric, order.index, order.positive_within, order.negative_beyond]
        judged = problem.relations.verdicts
        key = hashlib.sha256(json.dumps([__version__, problem.hashes, settings, self.anchors.spans()[0].stop]).encode())
        for part in (judged.pairs, judged.answers, source.anchors, source.candidates):
            key.update(part.tobytes())
        self.spans = {folder / f"{key.hexdigest()[:16]}-{n}.npz": span for n, span in enumerate(self.anchors.spans())}
        self.done = {file: block for file in self.spans if (block := _read(file))}

    def mine(self, spread: Executor | None, progress: Progress) -> MinedNegatives:
        """Without `spread`, in this process."""
        pending = [file for file in self.spans if file not in self.done]
        tasks = (self.anchors.block(self.spans[file]) for file in pending)
        results = spread(SearchWorker, self.arguments, tasks) if spread else map(self.miner.search, tasks)
        for file, block in zip(pending, results, strict=True):
            with replacing(file) as scratch, scratch.open("wb") as out:
                np.savez(out, *block)
            self.done[file] = block
            progress("searching", len(self.done), len(self.spans))
        return select_jointly(self.miner, self.anchors, [self.done.pop(file) for file in self.spans])

    def estimates(self, mined: MinedNegatives) -> dict[str, float | None]:
        """From a sample: the median rank of the kept pairs among all candidates, and an approximate index's recall."""
        rng, (selection, candidate_set, references, metric, index) = np.random.default_rng(0), self.arguments
        exact = (
            self.miner
            if index == "exact"
            else NegativeMiner(selection, candidate_set, references, metric, device=self.miner.device)
        )
        kept, found = np.flatnonzero(mined.negatives >= 0), dict[str, float | None](median_unfiltered_rank=None)
        if len(kept):
            at, place = np.divmod(rng.choice(kept, min(len(kept), SAMPLE), replace=False), selection.negatives)
            ceilings = mined.scores[at, place].astype(float)
            above = exact.neighbours.index.search(self.anchors.block(at).queries, 1, ceilings + np.abs(ceilings) * 1e-6)
            found["median_unfiltered_rank"] = float(np.median(above.above.cpu().numpy() + 1))

        def both(at: np.ndarray) -> Iterator[np.ndarray]:
            block = self.anchors.block(at)
            for miner in (self.miner, exact):
                yield miner.neighbours.search(*block[:2], selection.depth, *miner.limits(block))[0].columns

        if exact is not self.miner:
            found["recall"] = sampled_recall(len(self.anchors.rows), both, rng)
        return found


def _read(file: Path) -> MinedNegatives | None:
    try:
        with np.load(file, allow_pickle=False) as arrays:
            return MinedNegatives(*arrays.values())
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        return None
