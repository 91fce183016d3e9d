"""What an audit's verdicts say."""

import math
from typing import Any

import pandas as pd

from hardneg.experiments.audit import draw, folder
from hardneg.experiments.audit.start import review_page
from hardneg.experiments.data import verdicts
from hardneg.experiments.data.verdict_rows import PAIR
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.report import page

Z = 1.959964  # 95% of a normal distribution lies within this many deviations


def share(count: int, total: int) -> dict[str, Any]:
    """With Wilson's 95% interval, which holds at counts near 0 too."""
    if not total:
        return {"count": 0, "of": 0, "rate": None, "interval": None}
    middle, reach = count + Z**2 / 2, Z * math.sqrt(count * (total - count) / total + Z**2 / 4)
    interval = [min(1.0, max(0.0, (middle + sign * reach) / (total + Z**2))) for sign in (-1, 1)]
    return {"count": count, "of": total, "rate": count / total, "interval": interval}


def report(audit: folder.Audit) -> dict[str, Any]:
    """Write the report, the result and, if people disagree, a page for the adjudicator."""
    content, lines = audit.content, audit.lines()
    two_views, decided = content["two_views"], verdicts.deciding(lines, content["two_views"])
    pairs = verdicts.unordered(audit.pairs, two_views).merge(decided[[*PAIR, "verdict", "role"]], "left", PAIR)
    sample, suspects = (pairs[pairs["drawn"] == kind] for kind in ("random", "suspect"))

    people = (
        verdicts.latest(lines, two_views).query("role == 'person'").groupby(PAIR)["verdict"].agg(["size", "nunique"])
    )
    people = pairs.merge(people[people["size"] > 1].reset_index(), on=PAIR)
    disputed, adjudicated = people[people["nunique"] > 1], pairs[pairs["role"] == "adjudicator"]
    waiting = set(disputed.loc[disputed["role"] != "adjudicator", "pair"])
    values = pd.DataFrame(sample["slices"].tolist(), sample.index)
    result = {
        "format": folder.FORMAT,
        "mined_pairs": content["mined_pairs"],
        "drawn": len(pairs),
        "reviewed": int(pairs["verdict"].notna().sum()),
        "model_labelled": int((pairs["role"] == "model").sum()),
        "false_negatives": _positives(sample),
        "by_hardness": {third: _positives(sample[sample["hardness"] == third]) for third in draw.HARDNESS},
        "by_slice": {
            name: {value: _positives(rows) for value, rows in sample.groupby(values[name])} for name in values
        },
        "suspects": {"all": _positives(suspects)}
        | {sign: _positives(suspects.loc[[sign in signs for signs in suspects["signs"]]]) for sign in draw.SIGNS},
        "disagreement": share(len(disputed), len(people)),
        "positive_after_adjudication": share(int((adjudicated["verdict"] == "positive").sum()), len(adjudicated)),
        "open_disputes": len(waiting),
        "held_out_verdicts": int(decided[PAIR].isin(content["held_out"]).any(axis=1).sum()),
        "suppliers": content["suppliers"],
    }
    with audit.storage.locked():
        if waiting:
            open_pairs = [pair for pair in content["pairs"] if pair["pair"] in waiting]
            audit.storage.write(folder.DISPUTES, review_page(content["id"], open_pairs, "adjudicator"))
        elif folder.DISPUTES in audit.storage.names():
            audit.storage.delete(folder.DISPUTES)
        name = f"Audit of {content['mined'].removesuffix('.record.json')}"
        audit.storage.write(folder.REPORT, page("audit.html", name=name, result=result, spelled=spelled))
        audit.storage.write(folder.RESULT, to_json(result))
    return result


def spelled(found: dict[str, Any]) -> str:
    if not found["of"]:
        return f"{found['unknown']:,} unknown" if found.get("unknown") else "no verdicts"
    low, high = found["interval"]
    unknown = f"; {found['unknown']:,} more unknown" if found.get("unknown") else ""
    return f"{found['rate']:.1%} (95%: {low:.1%} to {high:.1%}; {found['count']:,} of {found['of']:,}{unknown})"


def _positives(pairs: pd.DataFrame) -> dict[str, Any]:
    """Unknown and disputed pairs are counted apart."""
    positive, negative, unknown = (int((pairs["verdict"] == word).sum()) for word in verdicts.WORDS["verdict"])
    return share(positive, positive + negative) | {"unknown": unknown}
