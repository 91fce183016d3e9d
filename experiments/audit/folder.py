"""An audit's folder. docs/audit.md describes its files."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from hardneg.experiments.audit import draw, items
from hardneg.experiments.data import verdicts, writing
from hardneg.experiments.data.tables import read_table
from hardneg.experiments.data.verdicts import FIELDS, PAIR
from hardneg.experiments.data.views import Progress
from hardneg.experiments.mining.record import Record, file_hash
from hardneg.experiments.report import page
from hardneg.experiments.runs import read_json, to_json
from hardneg.experiments.storage import Storage
from hardneg.miners import InputError

FORMAT = 1
RECORD, LEDGER, PAGE, SHEET = "audit.json", "verdicts.csv", "review.html", "review.csv"
DISPUTES, REPORT, RESULT = "disputes.html", "report.html", "result.json"
MOST = 10_000  # pairs in one audit
ANSWERS = {True: "positive", False: "negative", None: "unknown"}


@dataclass(frozen=True)
class Audit:
    storage: Storage

    @classmethod
    def open(cls, location: str) -> "Audit":
        if RECORD not in (storage := Storage(location)).names():
            raise InputError(f"{storage} is not an audit's folder: it has no {RECORD}. Start with hardneg audit draw.")
        return cls(storage)

    @cached_property
    def content(self) -> dict[str, Any]:
        return read_json(self.storage, RECORD, FORMAT)

    @property
    def pairs(self) -> pd.DataFrame:
        return pd.DataFrame(self.content["pairs"])

    def start(
        self, record: Record, budget: int, share: float, seed: int, family: str | None, progress: Progress
    ) -> None:
        """Draw the pairs. The verdicts that the mining used begin the ledger, so that one file carries them all."""
        folder = self.storage.on_disk()
        if taken := {RECORD, LEDGER, PAGE, SHEET, DISPUTES, REPORT, RESULT} & set(self.storage.names()):
            raise InputError(
                f"{folder} already holds {min(taken)}, and verdicts are never replaced. Choose another --out."
            )
        problem = record.problem(progress)
        source, manifest, mined = problem.source, problem.source.data.manifest, draw.mined_pairs(record, problem)
        if not manifest.has_ids:
            raise InputError(f"Verdicts are kept by id, so {manifest.source} needs an id column.")
        columns = ["label" if "label" in manifest else "id"]
        columns += [
            name.lower() for name in [family or "family"] if (family or name in manifest) and len(manifest.column(name))
        ]
        earlier = pd.DataFrame(columns=FIELDS, dtype=str)
        if record.order.verdicts:
            path = Path(record.order.verdicts)
            earlier = verdicts.read_lines(path, read_table(path, FIELDS, may_be_empty=True))
            earlier = verdicts.with_known_ids(earlier, path, manifest.table["id"], manifest.source)

        chosen, slices = draw.draw(problem, mined, budget, share, seed), source.data.slices(None)
        identity = hashlib.sha256(chosen.to_csv().encode() + record.content["pairs_sha256"].encode()).hexdigest()[:8]
        pairs = []
        for number, pair in enumerate(chosen.to_dict("records"), 1):
            anchor, candidate, views = pair["anchor"], pair["candidate"], source.data.views
            shown = {"anchor": (views[0], anchor), "candidate": (views[-1], candidate)}
            shown |= {"match": (views[1], anchor)} if views[1:] and views[1].present[anchor] else {}
            pairs.append(
                {"pair": f"p{number}-{identity}", PAIR[0]: manifest.id(anchor), PAIR[1]: manifest.id(candidate)}
                | {
                    name: None if pd.isna(pair.get(name)) else pair[name]
                    for name in ("drawn", "hardness", "score", "positive_score")
                }
                | {"signs": [sign for sign in draw.SIGNS if pair.get(sign) is True]}
                | {"slices": {name: manifest.table[name].iloc[anchor] for name in slices}}
                | {"items": {name: items.described(source, *where) for name, where in shown.items()}}
            )
            progress("preparing the items", number, len(chosen))
        content = {
            "format": FORMAT,
            "id": identity,
            "mined": record.path.name,
            "mined_pairs": len(mined),
            "seed": seed,
            "two_views": problem.relations.two_views,
            "suppliers": draw.suppliers(problem, mined, columns),
            "held_out": manifest.table["id"][source.held_out].tolist(),
            "training": manifest.table["id"][~source.held_out].tolist(),
            "pairs": pairs,
        }
        with self.storage.locked():
            self.storage.write(PAGE, review_page(identity, pairs, "person"))
            writing.write_table(folder / SHEET, [_sheet(pairs)])
            self.storage.write(RECORD, to_json(content))
            self._append(earlier)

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
            return self._append(lines)

    def judge(self, name: str, function: Callable[[items.Item, items.Item], Any], progress: Progress) -> int:
        """Each answer is kept at once, and a pair that this judge has answered is not asked again."""
        with self.storage.locked():
            lines, count = self.lines(), 0
            done = set(
                lines.loc[(lines["role"] == "model") & (lines["reviewer"] == name), PAIR].itertuples(index=False)
            )
            for number, pair in enumerate(self.content["pairs"], 1):
                if (ids := (pair[PAIR[0]], pair[PAIR[1]])) not in done:
                    shown = (pair["items"][end] for end in ("anchor", "candidate"))
                    try:
                        answer = function(*(items.Item(item["id"], item["content"], item["row"]) for item in shown))
                    except Exception as error:
                        raise InputError(
                            f"{name} failed on the pair {ids}: {error!r}. Its earlier answers are kept."
                        ) from error
                    answer = answer.item() if hasattr(answer, "item") else answer
                    verdict = ANSWERS[answer] if isinstance(answer, bool | None) else str(answer).strip().lower()
                    if verdict not in ANSWERS.values():
                        raise InputError(
                            f"{name} answered {answer!r} for the pair {ids}. "
                            "A judge returns positive, negative or unknown; or True, False or None."
                        )
                    self._write([[*ids, verdict, name, "model", ""]])
                    count += 1
                progress("judging", number, len(self.content["pairs"]))
        return count

    def _checked(self, path: Path, table: pd.DataFrame) -> pd.DataFrame:
        ids = pd.Index([*self.content["training"], *self.content["held_out"]])
        return verdicts.with_known_ids(verdicts.read_lines(path, table), path, ids, "the manifest")

    def _append(self, lines: pd.DataFrame) -> int:
        two_views, keys = self.content["two_views"], [*PAIR, "role", "reviewer"]
        standing = {
            tuple(line[:-1]): line[-1]
            for line in verdicts.latest(self.lines(), two_views)[[*keys, "verdict"]].to_numpy()
        }
        new = []
        for at, (*key, verdict) in verdicts.latest(lines, two_views)[[*keys, "verdict"]].iterrows():
            new += [at] if standing.get(tuple(key)) != verdict else []
        self._write(lines.loc[new, FIELDS].to_numpy().tolist())
        return len(new)

    def _write(self, lines: list[list[str]]) -> None:
        """The old bytes stay as they are, and the file is replaced whole, so that a kill cannot leave half a line."""
        header = ",".join(FIELDS).encode()
        old = self.storage.read(LEDGER) if LEDGER in self.storage.names() else header + b"\n"
        if old.splitlines()[:1] != [header]:
            raise InputError(f"{self.storage}/{LEDGER} must begin with {header.decode()}. Add verdicts with audit add.")
        table = pd.DataFrame(lines, columns=FIELDS, dtype=str).replace({"audit": {"": self.content["id"]}})
        new = table.apply(writing.escaped).to_csv(header=False, index=False)
        self.storage.write(LEDGER, old + b"\n" * (not old.endswith(b"\n")) + new.encode())


def review_page(identity: str, pairs: list[dict[str, Any]], role: str) -> bytes:
    """It shows neither scores nor why a pair was drawn, so that reviewers judge blind."""
    shown = [
        {"pair": pair["pair"]}
        | {name: {k: v for k, v in item.items() if k in ("id", "text", "uri")} for name, item in pair["items"].items()}
        for pair in pairs
    ]
    return page(
        "review.html",
        name="Review" if role == "person" else "Disputes",
        data={"id": identity, "role": role, "pairs": shown},
    )


def _sheet(pairs: list[dict[str, Any]]) -> dict[str, list[str]]:
    columns = {name: [pair[name] for pair in pairs] for name in ("pair", *PAIR)}
    for end in ("anchor", "match", "candidate"):
        if any(cells := [pair["items"].get(end, {}).get("content", "") for pair in pairs]):
            columns[end] = cells
    return columns | {"verdict": [""] * len(pairs), "reviewer": [""] * len(pairs)}
