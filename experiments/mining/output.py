"""A mined file and its record."""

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
from hardneg.experiments.mining.settings import PATHS, MiningSettings
from hardneg.miners import InputError
from hardneg.miners.negatives.miner import FILTERS, REASONS, MinedNegatives

WRITING = "writing"  # a file among the blocks while the output takes its place. It holds the order


@dataclass(frozen=True)
class MiningOutput:
    path: Path
    order: MiningSettings

    def beside(self, suffix: str) -> Path:
        return self.path.with_name(self.path.name + suffix)

    @property
    def work(self) -> Path:
        return self.beside(".unfinished")

    @contextmanager
    def claimed(self, overwrite: bool) -> Iterator[None]:
        """Refuse an output that cannot be written or would replace something. On success, the blocks are deleted."""
        order, suffix = self.order, writing.suffix_of(self.path)
        if suffix in writing.SHEETS and formats.has_lists(order.format, order.scores):
            raise InputError(
                f"This {order.format} output holds lists, which {suffix} cannot. Write .jsonl or .parquet."
            )
        if self.path.resolve() in [Path(path).resolve() for name in PATHS if (path := getattr(order, name))]:
            raise InputError(f"{self.path} is one of the inputs. Choose another --out.")
        marker = self.work / WRITING
        if not (marker.exists() and marker.read_text() == repr(order)):  # or a kill left this job's own files
            names = [self.beside(suffix).name for suffix in ("", record.SUFFIX, record.PAIRS)]
            Storage(self.path.parent).refuse_to_replace(names, overwrite)
        with Storage(self.work).locked():
            try:
                yield
                shutil.rmtree(self.work)
            finally:
                if self.work.exists() and not any(self.work.glob("*.npz")):
                    shutil.rmtree(self.work)

    def check(self, source: MiningRows) -> None:
        """A trainer's format needs the items themselves, and must hand them over unchanged."""
        manifest, rows = source.data.manifest, np.union1d(source.anchors, source.candidates)
        for view in source.data.views if self.order.format != "pairs" else ():
            if view.side not in manifest:
                raise InputError(
                    f"--format {self.order.format} writes items, but {manifest.source} has no {view.side} column."
                )
            if writing.suffix_of(self.path) in writing.SHEETS:
                problem = f"a spreadsheet would run its {view.side} as a formula. Write .jsonl or .parquet."
                manifest[rows].refuse(writing.harmful(manifest.table[view.side].iloc[rows]), problem)

    def write(self, problem: MiningInputs, blocks: BlockSearch, mined: MinedNegatives) -> dict[str, Any]:
        """Write the output, its pairs and its record, all or none, and return the record."""
        order, source = problem.order, problem.source
        table, names, blank = source.data.manifest.table, source.converted.names, pd.Series([], dtype=str)
        result = formats.MinedTable(
            *(source.anchors, blocks.positives, blocks.anchors.positive_scores, mined.negatives, mined.scores),
            *(table["id"], table.get("query", blank), table.get(source.data.views[-1].side, blank)),
            *(problem.relations.queries.contents, names, table.filter(["prompt", "type"])),
        )
        scores = order.scores or (source.converted.had_scores and order.format == "flag-embedding")
        paths = [self.path, *([] if order.format == "pairs" else [self.beside(record.PAIRS)])]

        def begin_replacing() -> None:
            (self.work / WRITING).write_text(repr(self.order))
            for suffix in (record.SUFFIX, record.PAIRS):
                self.beside(suffix).unlink(missing_ok=True)

        with replacing_together([*paths, self.beside(record.SUFFIX)], begin_replacing) as scratches:
            tables = result.tables(order.format, scores)
            rows = writing.write_into(scratches[0], self.path, tables, escape=order.format == "pairs")
            if order.format != "pairs":
                writing.write_into(scratches[1], paths[1], result.tables("pairs", False))
            content = self._record(problem, blocks, mined, result, rows)
            content["sha256"] = record.file_hash(scratches[0])
            content["pairs_sha256"] = record.file_hash(scratches[-2])
            scratches[-1].write_bytes(to_json(content))
        return content

    def _record(
        self, problem: MiningInputs, blocks: BlockSearch, mined: MinedNegatives, result: formats.MinedTable, rows: int
    ) -> dict[str, Any]:
        order, source = problem.order, problem.source
        table = source.data.manifest.table
        ids_in_a_sheet = order.format == "pairs" and writing.suffix_of(self.path) in writing.SHEETS
        missing, ids = (mined.negatives < 0).sum(axis=1), table["id"].iloc[source.anchors]
        saved = order.saved(self.path.parent)
        return {
            "format": record.FORMAT,
            "hardneg": __version__,
            "order": saved | ({"model": redacted(saved["model"])} if isinstance(saved["model"], str) else {}),
            "hashes": problem.hashes,
            "counts": {
                "anchors": len(source.anchors),
                "candidates": len(blocks.candidate_set),
                "pairs": int((mined.negatives >= 0).sum()),
                "rows": rows,
                "held_out": int(source.held_out.sum()),
                "copies": len(source.candidates) - len(blocks.candidate_set),
                "without_a_positive": int((blocks.positives < 0).sum()),
                "not_in_the_format": int((result.usable("pairs") & ~result.usable(order.format)).sum()),
                "escaped_ids": int(writing.formulas(table["id"]).sum()) * ids_in_a_sheet,
            },
            "removed": dict(zip(FILTERS, mined.removed.tolist(), strict=True)),
            **blocks.estimates(mined),
            "shortfalls": {
                REASONS[code]: dict(
                    zip(ids[mined.reasons == code], missing[mined.reasons == code].tolist(), strict=True)
                )
                for code in np.unique(mined.reasons[missing > 0])
            },
            "verdicts": [] if problem.verdicts is None else problem.verdicts.to_numpy().tolist(),
        }
