"""An audit's folder, and its ledger: the file that keeps every verdict. docs/audit.md describes the files."""

from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hardneg.experiments import migrations
from hardneg.experiments.data import audit_hashes, verdicts
from hardneg.experiments.data.audit_hashes import AUDIT_FORMAT, AUDIT_LEDGER, AUDIT_RECORD
from hardneg.experiments.data.verdict_rows import PAIR, with_restored_ids
from hardneg.experiments.data.verdicts import FIELDS
from hardneg.experiments.io import writing
from hardneg.experiments.io.json_files import read_json
from hardneg.experiments.io.storage import Storage
from hardneg.experiments.io.tables import read_table
from hardneg.experiments.mining.record import file_hash
from hardneg.miners import InputError

PAGE = "review.html"
SHEET = "review.csv"
DISPUTES = "disputes.html"
REPORT = "report.html"
RESULT = "result.json"
FILES = (AUDIT_RECORD, AUDIT_LEDGER, PAGE, SHEET, DISPUTES, REPORT, RESULT)
MOST_PAIRS = 10_000  # in one audit


class _Answer(NamedTuple):
    """One reviewer's verdict on one pair. An unknown time is NaT, which is neither earlier nor later than another."""

    verdict: str | None = None
    time: Any = pd.NaT


@dataclass(frozen=True)
class Audit:
    """An audit whose pairs are drawn.

    Attributes:
        storage: Its folder.
        record: The content of its audit.json: the drawn pairs with their items, and the manifest's ids.
    """

    storage: Storage
    record: dict[str, Any]

    @classmethod
    def open(cls, location: str) -> Audit:
        """Return the audit in a folder.

        Raises:
            InputError: If the folder has no audit's record, or a damaged one.
        """
        storage = Storage(location)
        if AUDIT_RECORD not in storage.names():
            raise InputError(
                f"{storage} is not an audit's folder: it has no {AUDIT_RECORD}. Start with hardneg audit draw."
            )
        return cls(storage, audit_hashes.record_with_hashes(read_json(storage, AUDIT_RECORD, AUDIT_FORMAT)))

    @property
    def pairs(self) -> pd.DataFrame:
        """The drawn pairs, one in each row."""
        return pd.DataFrame(self.record["pairs"])

    def lines(self) -> pd.DataFrame:
        """Return the lines of the ledger, oldest first, with all the `FIELDS`."""
        path = self.storage.on_disk() / AUDIT_LEDGER
        if not path.exists():
            return pd.DataFrame(columns=FIELDS, dtype=str)
        return self._checked_lines(path, read_table(path, FIELDS, may_be_empty=True))

    def add(self, path: Path, reviewer: str | None, role: str | None) -> int:
        """Append a file's verdicts to the ledger, except those that say nothing new.

        Args:
            path: The review page's export, a filled-in sheet, or another ledger.
            reviewer: The name for the lines that have none. With None, the file counts as a reviewer of its own.
            role: If given, the role for every line.

        Returns:
            The number of verdicts that are new or changed.

        Raises:
            InputError: If the file has no verdict, a bad one, or an unknown pair or id. Nothing is added then.
        """
        table = read_table(path, [*FIELDS, "pair"])
        saved_at = datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="milliseconds")
        if "pair" in table:
            table = self._with_ids_of_pairs(path, table)
        reviewer = reviewer or f"{path.stem}-{file_hash(path)[:6]}"
        table = table.assign(reviewer=table["reviewer"].replace("", reviewer) if "reviewer" in table else reviewer)
        if role:
            table = table.assign(role=role)
        lines = self._checked_lines(path, table)
        if lines.empty:
            raise InputError(f"{path} holds no verdict yet. Fill in positive, negative or unknown.")
        self._refuse_unknown_ids(path, lines)
        with self.storage.locked():
            return self.append(lines, saved_at)

    def append(self, lines: pd.DataFrame, saved_at: str = "") -> int:
        """Append the lines that are no older than their reviewer's last ones on the same pairs.

        Args:
            lines: Verdicts, with all the `FIELDS`.
            saved_at: The time of the lines that do not say when they were answered.

        Returns:
            The number of verdicts that are new or changed.
        """
        is_dated = (lines["answered_at"] != "").to_numpy()
        lines = lines.assign(answered_at=lines["answered_at"].replace("", saved_at))
        old_lines = self.lines()
        answers = self._keyed_answers(pd.concat([old_lines, lines], ignore_index=True))
        before = dict(answers[: len(old_lines)])
        after = dict(before)
        newest_lines = {}
        for number, (key, answer) in enumerate(answers[len(old_lines) :]):
            is_outdated = answer.time < after.get(key, _Answer()).time
            if not is_outdated:
                after[key] = answer
                newest_lines[key] = number

        known_aliases = {"", *old_lines["alias"]}
        kept = []
        changed_count = 0
        for key, number in newest_lines.items():
            is_changed = before.get(key, _Answer()).verdict != after[key].verdict
            # A verdict that was given again is kept with its new time, so that no export from in between can undo it.
            is_repeated = is_dated[number] and before.get(key) != after[key]
            names_an_alias = lines["alias"].iloc[number] not in known_aliases
            if is_changed or is_repeated or names_an_alias:
                kept.append(number)
            if is_changed:
                changed_count += 1
        self.write_lines(lines.iloc[sorted(kept)])
        return changed_count

    def write_lines(self, lines: pd.DataFrame) -> None:
        """Append all these lines to the ledger, with this audit's id and their items' hashes where they have none.

        The file is replaced whole, so that a kill cannot leave half a line.

        Raises:
            InputError: If the ledger's header was changed.
        """
        header = ",".join(FIELDS).encode()
        ledger = self.storage.read(AUDIT_LEDGER) if AUDIT_LEDGER in self.storage.names() else header + b"\n"
        ledger = migrations.verdict_ledger(ledger, self.record)
        if ledger.splitlines()[:1] != [header]:
            raise InputError(
                f"{self.storage}/{AUDIT_LEDGER} must begin with {header.decode()}. Add verdicts with audit add."
            )
        if not ledger.endswith(b"\n"):
            ledger += b"\n"
        table = lines.reindex(columns=FIELDS, fill_value="").astype(str)
        table = table.assign(audit=table["audit"].replace("", self.record["id"]), hardneg_format=str(verdicts.FORMAT))
        table = audit_hashes.with_drawn_hashes(table, self.record)
        added = table.apply(writing.escaped).to_csv(header=False, index=False)
        self.storage.write(AUDIT_LEDGER, ledger + added.encode())

    def _checked_lines(self, path: Path, table: pd.DataFrame) -> pd.DataFrame:
        return with_restored_ids(verdicts.read_lines(path, table), audit_hashes.ids_of_audit(self.record), path)

    def _with_ids_of_pairs(self, path: Path, table: pd.DataFrame) -> pd.DataFrame:
        """Take each line's ids from the drawn pair that it names, since a spreadsheet may have turned 007 into 7."""
        drawn = self.pairs.set_index("pair")
        unknown = table.loc[~table["pair"].isin(["", *drawn.index]), "pair"]
        if len(unknown):
            raise InputError(f"{path}: the pair {unknown.iloc[0]!r} is not of the audit in {self.storage}.")
        for name in PAIR:
            ids = writing.escaped(drawn[name]).reindex(table["pair"]).set_axis(table.index)
            table = table.assign(**{name: ids.fillna(table.get(name, ""))})
        return table

    def _refuse_unknown_ids(self, path: Path, lines: pd.DataFrame) -> None:
        """An id that the manifest lacks is a typing mistake, unless another audit has checked the line."""
        ids = audit_hashes.ids_of_audit(self.record)
        for name in PAIR:
            is_sound = lines[name].isin(ids) | lines[name].str.startswith(verdicts.CORPUS)
            if is_sound.any():  # otherwise the file is about another table
                is_sound |= lines["audit"] != ""
            if not is_sound.all():
                pair = tuple(lines.loc[~is_sound, PAIR].iloc[0])
                raise InputError(f"{path}, pair {pair}: the manifest has no row with this {name}.")

    def _keyed_answers(self, lines: pd.DataFrame) -> list[tuple[tuple[Any, ...], _Answer]]:
        """Return each line's answer, after a key that is equal for one reviewer's lines on one pair."""
        lines = verdicts.with_one_name_each(verdicts.unordered(lines, self.record["two_views"]))
        keys = lines[[*PAIR, "role", "reviewer"]].itertuples(index=False, name=None)
        times = pd.to_datetime(lines["answered_at"], errors="coerce", utc=True, format="ISO8601").tolist()
        return [(key, _Answer(verdict, time)) for key, verdict, time in zip(keys, lines["verdict"], times, strict=True)]
