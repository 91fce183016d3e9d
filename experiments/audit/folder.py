"""An audit's folder, and its ledger of verdicts. docs/audit.md describes its files."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments import migrations
from hardneg.experiments.data import audit_hashes, verdicts
from hardneg.experiments.data.verdict_rows import PAIR, with_restored_ids
from hardneg.experiments.data.verdicts import FIELDS
from hardneg.experiments.io import writing
from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.mining.record import file_hash
from hardneg.miners import InputError

FORMAT = 1
RECORD, LEDGER, PAGE, SHEET = "audit.json", "verdicts.csv", "review.html", "review.csv"
DISPUTES, REPORT, RESULT = "disputes.html", "report.html", "result.json"
MOST = 10_000  # pairs in one audit


@dataclass(frozen=True)
class Audit:
    storage: Storage
    content: dict[str, Any]  # of its record

    @classmethod
    def open(cls, location: str) -> Audit:
        if RECORD not in (storage := Storage(location)).names():
            raise InputError(f"{storage} is not an audit's folder: it has no {RECORD}. Start with hardneg audit draw.")
        return cls(storage, audit_hashes.record_with_hashes(read_json(storage, RECORD, FORMAT)))

    @property
    def pairs(self) -> pd.DataFrame:
        return pd.DataFrame(self.content["pairs"])

    def lines(self) -> pd.DataFrame:
        path = self.storage.on_disk() / LEDGER
        return (
            self._checked(path, read_table(path, FIELDS, may_be_empty=True))
            if path.exists()
            else pd.DataFrame(columns=FIELDS, dtype=str)
        )

    def add(self, path: Path, reviewer: str | None, role: str | None) -> int:
        """Append a file's verdicts, less those that say nothing new. Without a name, each file is a reviewer."""
        table = read_table(path, [*FIELDS, "pair"])
        saved_at = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="milliseconds")
        if "pair" in table:  # a spreadsheet may have turned the id 007 into 7
            known = self.pairs.set_index("pair")
            if len(strange := table.loc[~table["pair"].isin(["", *known.index]), "pair"]):
                raise InputError(f"{path}: the pair {strange.iloc[0]!r} is not of the audit in {self.storage}.")
            ids = {name: writing.escaped(known[name]).reindex(table["pair"]).set_axis(table.index) for name in PAIR}
            table = table.assign(**{name: ids[name].fillna(table.get(name, "")) for name in PAIR})
        given = {"reviewer": reviewer or f"{path.stem}-{file_hash(path)[:6]}", "role": role or ""}
        table = table.assign(**{k: table[k].replace("", v) if k in table else v for k, v in given.items()})
        lines = self._checked(path, table.assign(role=role) if role else table)
        if lines.empty:
            raise InputError(f"{path} holds no verdict yet. Fill in positive, negative or unknown.")
        ids = pd.Index([*self.content["training"], *self.content["held_out"]])
        for name in PAIR:  # a typing mistake, unless another audit has checked the line
            sound = lines[name].isin(ids) | lines[name].str.startswith(verdicts.CORPUS)
            sound |= (lines["audit"] != "") & bool(sound.any())
            for pair in lines.loc[~sound, PAIR].head(1).itertuples(index=False, name=None):
                raise InputError(f"{path}, pair {pair}: the manifest has no row with this {name}.")
        with self.storage.locked():
            return self.append(lines, saved_at)

    def _checked(self, path: Path, table: pd.DataFrame) -> pd.DataFrame:
        ids = pd.Index([*self.content["training"], *self.content["held_out"]])
        return with_restored_ids(verdicts.read_lines(path, table), ids, path)

    def append(self, lines: pd.DataFrame, saved_at: str = "") -> int:
        """Append the lines that are newer than their reviewer's standing ones, and count those that change a verdict.

        Args:
            lines: Verdicts, with all the `FIELDS`.
            saved_at: The time of the lines that do not say when they were answered.
        """
        dated = (lines["answered_at"] != "").to_numpy()
        lines = lines.assign(answered_at=lines["answered_at"].replace("", saved_at))
        old = self.lines()
        both = verdicts.unordered(pd.concat([old, lines], ignore_index=True), self.content["two_views"])
        keys = list(verdicts.with_one_name_each(both)[[*PAIR, "role", "reviewer"]].itertuples(index=False))
        times = pd.to_datetime(both["answered_at"], errors="coerce", utc=True, format="ISO8601").tolist()
        answers = list(zip(both["verdict"], times, strict=True))
        before = dict(zip(keys[: len(old)], answers, strict=False))
        standing, chosen = dict(before), {}
        for at in range(len(old), len(both)):
            if not times[at] < standing.get(keys[at], (None, pd.NaT))[1]:
                standing[keys[at]] = answers[at]
                chosen[keys[at]] = at - len(old)
        changed = {key for key in chosen if before.get(key, [None])[0] != standing[key][0]}
        # A verdict that was given again is kept with its new time, so that no export from in between can undo it.
        repeated = {key for key, at in chosen.items() if dated[at] and before.get(key) != standing[key]}
        renamed = {key for key, at in chosen.items() if lines["alias"].iloc[at] not in {"", *old["alias"]}}
        self.write_lines(lines.iloc[sorted(chosen[key] for key in changed | repeated | renamed)])
        return len(changed)

    def write_lines(self, lines: pd.DataFrame) -> None:
        """The old lines stay as they are, and the file is replaced whole, so that a kill cannot leave half a line."""
        header = ",".join(FIELDS).encode()
        old = self.storage.read(LEDGER) if LEDGER in self.storage.names() else header + b"\n"
        old = migrations.verdict_ledger(old, self.content)
        if old.splitlines()[:1] != [header]:
            raise InputError(f"{self.storage}/{LEDGER} must begin with {header.decode()}. Add verdicts with audit add.")
        table = lines.reindex(columns=FIELDS, fill_value="").astype(str)
        table = table.assign(audit=table["audit"].replace("", self.content["id"]), hardneg_format=str(verdicts.FORMAT))
        table = audit_hashes.with_drawn_hashes(table, self.content)
        new = table.apply(writing.escaped).to_csv(header=False, index=False)
        self.storage.write(LEDGER, old + b"\n" * (not old.endswith(b"\n")) + new.encode())
