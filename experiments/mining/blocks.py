"""Searches for the anchors' negatives in blocks, each of which is kept on the disk until the output is written."""

import hashlib
import json
import logging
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

ROUNDING = 1e-6  # a candidate outranks a pair only if its score is higher by this share

logger = logging.getLogger(__name__)


class SearchWorker:
    """Searches blocks of anchors for an `Executor`. It builds its index when the first block comes.

    Args:
        *miner_arguments: Those of `NegativeMiner`, without the device.
    """

    def __init__(self, *miner_arguments: Any) -> None:
        self.miner = NegativeMiner(*miner_arguments, device=WorkerGroup.single().device)  # type: ignore[misc]

    def __call__(self, block: AnchorBlock) -> MinedNegatives:
        """Return the block's negatives."""
        return self.miner.search(block)


class BlockSearch:
    """A search for negatives that can be resumed after any block of anchors.

    Args:
        mining_inputs: The rows, their relations and their vectors.
        folder: Keeps the finished blocks. Those that an earlier search of the same inputs left there are used.

    Attributes:
        positives: The row of each anchor's nearest positive, or -1.
        anchors: The anchors' rows and vectors, and their positives' scores.
        candidate_set: The distinct candidates.
        miner: Searches in this process.
        spans: For each block's file, its slice of the anchors.
        done: For each finished block's file, its negatives.
    """

    def __init__(self, mining_inputs: MiningInputs, folder: Path) -> None:
        settings = mining_inputs.settings
        rows = mining_inputs.rows
        embeddings = mining_inputs.embeddings
        relations = mining_inputs.relations
        self.positives, positive_scores = nearest_positives(embeddings, relations, rows.anchors, rows.candidates)
        self.anchors = Anchors(rows.anchors, embeddings.queries, positive_scores)
        self.candidate_set = candidates_for(relations, rows.candidates, settings.selection)
        self._miner_arguments = (
            settings.selection,
            self.candidate_set,
            embeddings.references[self.candidate_set.rows],
            embeddings.metric,
            settings.index,
        )
        self.miner = NegativeMiner(*self._miner_arguments, device=WorkerGroup.single().device)

        spans = self.anchors.spans()
        key = _search_key(mining_inputs, block_size=spans[0].stop)
        self.spans = {folder / f"{key}-{number}.npz": span for number, span in enumerate(spans)}
        stored = {file: _read_block(file) for file in self.spans}
        self.done = {file: block for file, block in stored.items() if block}

    def mine(self, executor: Executor | None, progress: Progress) -> MinedNegatives:
        """Search the unfinished blocks, and return the negatives of all the anchors.

        Args:
            executor: Does the searches. With None, this process does.
            progress: Is told of each finished block.
        """
        pending = [file for file in self.spans if file not in self.done]
        logger.info("Searching %d candidates for %d blocks of anchors.", len(self.candidate_set), len(pending))
        tasks = (self.anchors.block(self.spans[file]) for file in pending)
        results = executor(SearchWorker, self._miner_arguments, tasks) if executor else map(self.miner.search, tasks)
        for file, block in zip(pending, results, strict=True):
            with replacing(file) as scratch, scratch.open("wb") as out:
                np.savez(out, *block)
            self.done[file] = block
            progress("searching", len(self.done), len(self.spans))
        return select_jointly(self.miner, self.anchors, [self.done.pop(file) for file in self.spans])

    def estimates(self, mined: MinedNegatives) -> dict[str, float | None]:
        """Return figures about the `mined` negatives, from a sample.

        Returns:
            `median_unfiltered_rank`, the median rank of a kept negative among all the candidates, or None if none was
            kept. With an approximate index, also its `recall`.
        """
        rng = np.random.default_rng(0)
        selection, candidate_set, references, metric, index = self._miner_arguments
        exact_miner = self.miner
        if index != "exact":
            exact_miner = NegativeMiner(selection, candidate_set, references, metric, device=self.miner.device)
        estimates = {"median_unfiltered_rank": self._median_rank(mined, exact_miner, rng)}

        def approximate_and_exact(sample: np.ndarray) -> Iterator[np.ndarray]:
            block = self.anchors.block(sample)
            for miner in (self.miner, exact_miner):
                found = miner.neighbours.search(block.rows, block.queries, selection.depth, *miner.limits(block))[0]
                yield found.columns

        if index != "exact":
            estimates["recall"] = sampled_recall(len(self.anchors.rows), approximate_and_exact, rng)
        return estimates

    def _median_rank(self, mined: MinedNegatives, exact_miner: NegativeMiner, rng: np.random.Generator) -> float | None:
        kept = np.flatnonzero(mined.negatives >= 0)
        if not len(kept):
            return None
        sample = rng.choice(kept, min(len(kept), SAMPLE), replace=False)
        anchors, ranks = np.divmod(sample, exact_miner.selection.negatives)
        scores = mined.scores[anchors, ranks].astype(float)
        ceilings = scores + np.abs(scores) * ROUNDING
        found = exact_miner.neighbours.index.search(self.anchors.block(anchors).queries, 1, ceilings)
        return float(np.median(found.above.cpu().numpy() + 1))


def _search_key(mining_inputs: MiningInputs, block_size: int) -> str:
    """Return a hash of all that decides a block's content, so that no other search's blocks are resumed."""
    settings = mining_inputs.settings
    rows = mining_inputs.rows
    verdicts = mining_inputs.relations.verdicts
    described = [
        asdict(settings.selection),
        settings.metric,
        settings.index,
        settings.positive_within,
        settings.negative_beyond,
    ]
    digest = hashlib.sha256(json.dumps([__version__, mining_inputs.hashes, described, block_size]).encode())
    for array in (verdicts.pairs, verdicts.answers, rows.anchors, rows.candidates):
        digest.update(array.tobytes())
    return digest.hexdigest()[:16]


def _read_block(file: Path) -> MinedNegatives | None:
    """Return a stored block, or None if it is missing or damaged."""
    try:
        with np.load(file, allow_pickle=False) as arrays:
            return MinedNegatives(*arrays.values())
    except OSError, ValueError, EOFError, zipfile.BadZipFile:
        return None
