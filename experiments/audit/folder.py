"""An audit's folder, and its ledger of verdicts. docs/audit.md describes its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments.data import verdicts, writing
from hardneg.experiments.data.tables import read_table
from hardneg.experiments.data.verdicts import FIELDS, PAIR
from hardneg.experiments.mining.record import file_hash
from hardneg.experiments.runs import read_json
from hardneg.experiments.storage import Storage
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
        return cls(storage, read_json(storage, RECORD, FORMAT))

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
        with self.storage.locked():
            return self.append(lines)

    def _checked(self, path: Path, table: pd.DataFrame) -> pd.DataFrame:
        ids = pd.Index([*self.content["training"], *self.content["held_out"]])
        return verdicts.with_known_ids(verdicts.read_lines(path, table), path, ids, "the manifest")

    def append(self, lines: pd.DataFrame) -> int:
        two_views, keys = self.content["two_views"], [*PAIR, "role", "reviewer"]
        standing = {
            tuple(line[:-1]): line[-1]
            for line in verdicts.latest(self.lines(), two_views)[[*keys, "verdict"]].to_numpy()
        }
        new = []
        for at, (*key, verdict) in verdicts.latest(lines, two_views)[[*keys, "verdict"]].iterrows():
            new += [at] if standing.get(tuple(key)) != verdict else []
        self.write_lines(lines.loc[new, FIELDS].to_numpy().tolist())
        return len(new)

    def write_lines(self, lines: list[list[str]]) -> None:
        """The old bytes stay as they are, and the file is replaced whole, so that a kill cannot leave half a line."""
        header = ",".join(FIELDS).encode()
        old = self.storage.read(LEDGER) if LEDGER in self.storage.names() else header + b"\n"
        if old.splitlines()[:1] != [header]:
            raise InputError(f"{self.storage}/{LEDGER} must begin with {header.decode()}. Add verdicts with audit add.")
        table = pd.DataFrame(lines, columns=FIELDS, dtype=str).replace({"audit": {"": self.content["id"]}})
        new = table.apply(writing.escaped).to_csv(header=False, index=False)
        self.storage.write(LEDGER, old + b"\n" * (not old.endswith(b"\n")) + new.encode())
