"""Writes a mined file and its record."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hardneg import __version__
from hardneg.experiments.io import writing
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.io.storage import Storage, redacted, replacing_together
from hardneg.experiments.mining import formats, record
from hardneg.experiments.mining.blocks import BlockSearch
from hardneg.experiments.mining.inputs import MiningInputs
from hardneg.experiments.mining.rows import MiningRows
from hardneg.experiments.mining.settings import PATH_SETTINGS, MiningSettings
from hardneg.miners import InputError
from hardneg.miners.negatives.miner import FILTERS, REASONS, MinedNegatives

WRITING_MARKER = "writing"  # a file among the blocks while the output takes its place. It holds the settings


@dataclass(frozen=True)
class MiningOutput:
    """The files that one `hardneg mine` writes.

    Attributes:
        path: The mined file. Its record lies beside it and, unless its format is `pairs`, so do its pairs by id.
        settings: As the user gave them.
    """

    path: Path
    settings: MiningSettings

    def beside(self, suffix: str) -> Path:
        """Return the mined file's path with `suffix` appended."""
        return self.path.with_name(self.path.name + suffix)

    @property
    def block_folder(self) -> Path:
        """The folder that keeps the finished blocks of the search until the output is written."""
        return self.beside(".unfinished")

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Lock the output for the work within. If that succeeds, the blocks are deleted.

        Args:
            overwrite: Whether an earlier output may be replaced.

        Raises:
            InputError: If the file's type cannot hold the format, or it would replace an input or something unasked.
        """
        settings = self.settings
        suffix = writing.suffix_of(self.path)
        if suffix in writing.SHEETS and formats.has_lists(settings.format, settings.scores):
            raise InputError(
                f"This {settings.format} output holds lists, which {suffix} cannot. Write .jsonl or .parquet."
            )
        input_paths = [getattr(settings, name) for name in PATH_SETTINGS]
        if self.path.resolve() in [Path(path).resolve() for path in input_paths if path]:
            raise InputError(f"{self.path} is one of the inputs. Choose another --out.")
        marker = self.block_folder / WRITING_MARKER
        killed_while_writing = marker.exists() and marker.read_text() == repr(settings)
        if not killed_while_writing:  # if it was, the files that are there are this job's own
            names = [self.beside(ending).name for ending in ("", record.SUFFIX, record.PAIRS_SUFFIX)]
            Storage(self.path.parent).refuse_to_replace(names, overwrite)
        with Storage(self.block_folder).locked():
            try:
                yield
                shutil.rmtree(self.block_folder)
            finally:
                if self.block_folder.exists() and not any(self.block_folder.glob("*.npz")):
                    shutil.rmtree(self.block_folder)

    def check(self, rows: MiningRows) -> None:
        """Check that a trainer's format can hand over the items of these rows unchanged.

        Raises:
            InputError: If the table has no items, or a spreadsheet would run one of them as a formula.
        """
        if self.settings.format == "pairs":
            return
        manifest = rows.data.manifest
        used = np.union1d(rows.anchors, rows.candidates)
        for view in rows.data.views:
            if view.side not in manifest:
                raise InputError(
                    f"--format {self.settings.format} writes items, but {manifest.source} has no {view.side} column."
                )
            if self._is_sheet:
                message = f"a spreadsheet would run its {view.side} as a formula. Write .jsonl or .parquet."
                manifest[used].refuse(writing.harmful(manifest.table[view.side].iloc[used]), message)

    def write(self, mining_inputs: MiningInputs, search: BlockSearch, mined: MinedNegatives) -> dict[str, Any]:
        """Write the mined file, its pairs and its record: all of them, or none.

        Args:
            mining_inputs: What was searched.
            search: The finished search.
            mined: Its result.

        Returns:
            The record.

        Raises:
            InputError: If a file cannot be written. An earlier output then stays as it was.
        """
        settings = mining_inputs.settings
        table = _mined_table(mining_inputs, search, mined)
        renews_scores = mining_inputs.rows.converted.had_scores and settings.format == "flag-embedding"
        is_pairs = settings.format == "pairs"
        paths = [self.path] if is_pairs else [self.path, self.beside(record.PAIRS_SUFFIX)]

        def begin_replacing() -> None:
            (self.block_folder / WRITING_MARKER).write_text(repr(self.settings))
            for suffix in (record.SUFFIX, record.PAIRS_SUFFIX):
                self.beside(suffix).unlink(missing_ok=True)

        with replacing_together([*paths, self.beside(record.SUFFIX)], begin_replacing) as scratches:
            mined_scratch = scratches[0]
            pairs_scratch, record_scratch = scratches[-2:]  # in the format `pairs`, the mined file holds the pairs
            blocks = table.tables(settings.format, settings.scores or renews_scores)
            row_count = writing.write_into(mined_scratch, self.path, blocks, escape=is_pairs)
            if not is_pairs:
                writing.write_into(pairs_scratch, paths[1], table.tables("pairs", with_scores=False))
            content = self._record(mining_inputs, search, mined, table, row_count)
            content["sha256"] = record.file_hash(mined_scratch)
            content["pairs_sha256"] = record.file_hash(pairs_scratch)
            record_scratch.write_bytes(to_json(content))
        return content

    @property
    def _is_sheet(self) -> bool:
        return writing.suffix_of(self.path) in writing.SHEETS

    def _record(
        self,
        mining_inputs: MiningInputs,
        search: BlockSearch,
        mined: MinedNegatives,
        table: formats.MinedTable,
        row_count: int,
    ) -> dict[str, Any]:
        settings = mining_inputs.settings
        rows = mining_inputs.rows
        stored_settings = settings.to_record(self.path.parent)
        if isinstance(stored_settings["model"], str):
            stored_settings["model"] = redacted(stored_settings["model"])
        escapes_ids = settings.format == "pairs" and self._is_sheet
        return {
            "format": record.FORMAT,
            "hardneg": __version__,
            "order": stored_settings,
            "hashes": mining_inputs.hashes,
            "counts": {
                "anchors": len(rows.anchors),
                "candidates": len(search.candidate_set),
                "pairs": int((mined.negatives >= 0).sum()),
                "rows": row_count,
                "held_out": int(rows.held_out.sum()),
                "copies": len(rows.candidates) - len(search.candidate_set),
                "without_a_positive": int((search.positives < 0).sum()),
                "not_in_the_format": int((table.usable("pairs") & ~table.usable(settings.format)).sum()),
                "escaped_ids": int(writing.formulas(table.ids).sum()) if escapes_ids else 0,
            },
            "removed": dict(zip(FILTERS, mined.removed.tolist(), strict=True)),
            **search.estimates(mined),
            "shortfalls": _shortfalls(mined, table.ids.iloc[rows.anchors]),
            "verdicts": [] if mining_inputs.verdicts is None else mining_inputs.verdicts.to_numpy().tolist(),
        }


def _mined_table(mining_inputs: MiningInputs, search: BlockSearch, mined: MinedNegatives) -> formats.MinedTable:
    rows = mining_inputs.rows
    table = rows.data.manifest.table
    no_column = pd.Series([], dtype=str)
    return formats.MinedTable(
        anchors=rows.anchors,
        positives=search.positives,
        positive_scores=search.anchors.positive_scores,
        negatives=mined.negatives,
        scores=mined.scores,
        ids=table["id"],
        queries=table.get("query", no_column),
        documents=table.get(rows.data.views[-1].side, no_column),
        query_contents=mining_inputs.relations.queries.contents,
        names=rows.converted.names,
        extras=table.filter(["prompt", "type"]),
    )


def _shortfalls(mined: MinedNegatives, anchor_ids: pd.Series) -> dict[str, dict[str, int]]:
    """Return, for each reason, the anchors that it left short and how many negatives each one lacks."""
    missing = (mined.negatives < 0).sum(axis=1)
    shortfalls = {}
    for reason in np.unique(mined.reasons[missing > 0]):
        affected = mined.reasons == reason
        shortfalls[REASONS[reason]] = dict(zip(anchor_ids[affected], missing[affected].tolist(), strict=True))
    return shortfalls
