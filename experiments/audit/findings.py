"""Reports what an audit's verdicts say."""

import math
from typing import Any

import pandas as pd

from hardneg.experiments.audit import draw, folder
from hardneg.experiments.audit.start import review_page
from hardneg.experiments.data import verdicts
from hardneg.experiments.data.audit_hashes import AUDIT_FORMAT
from hardneg.experiments.data.verdict_rows import PAIR
from hardneg.experiments.io.json_files import to_json
from hardneg.experiments.report import page

Z_95 = 1.959964  # 95% of a normal distribution lies within this many standard deviations


def proportion(count: int, total: int) -> dict[str, Any]:
    """Return a `count` `of` a total, with its `rate` and Wilson's 95% `interval`, which holds at counts near 0 too.

    If the total is 0, the rate and the interval are None.
    """
    if not total:
        return {"count": 0, "of": 0, "rate": None, "interval": None}
    centre = count + Z_95**2 / 2
    half_width = Z_95 * math.sqrt(count * (total - count) / total + Z_95**2 / 4)
    bounds = [(centre + sign * half_width) / (total + Z_95**2) for sign in (-1, 1)]
    interval = [min(1.0, max(0.0, bound)) for bound in bounds]
    return {"count": count, "of": total, "rate": count / total, "interval": interval}


def describe_proportion(found: dict[str, Any]) -> str:
    """Return a `proportion` in words, with the number of unknown pairs if it has one.

    >>> describe_proportion(proportion(3, 100))
    '3.0% (95%: 1.0% to 8.5%; 3 of 100)'
    """
    if not found["of"]:
        return f"{found['unknown']:,} unknown" if found.get("unknown") else "no verdicts"
    low, high = found["interval"]
    unknown = f"; {found['unknown']:,} more unknown" if found.get("unknown") else ""
    return f"{found['rate']:.1%} (95%: {low:.1%} to {high:.1%}; {found['count']:,} of {found['of']:,}{unknown})"


def report(audit: folder.Audit) -> dict[str, Any]:
    """Write an audit's report, its result and, if people disagree, a page for the adjudicator.

    Returns:
        The result, which docs/audit.md describes.
    """
    record = audit.record
    lines = audit.lines()
    two_views = record["two_views"]
    decided = verdicts.deciding(lines, two_views)
    pairs = verdicts.unordered(audit.pairs, two_views).merge(decided[[*PAIR, "verdict", "role"]], "left", PAIR)
    sample = pairs[pairs["drawn"] == "random"]
    adjudicated = pairs[pairs["role"] == "adjudicator"]
    seen_by_several = _seen_by_several(pairs, lines, two_views)
    disputed = seen_by_several[seen_by_several["distinct_verdicts"] > 1]
    open_disputes = set(disputed.loc[disputed["role"] != "adjudicator", "pair"])
    result = {
        "format": AUDIT_FORMAT,
        "mined_pairs": record["mined_pairs"],
        "drawn": len(pairs),
        "reviewed": int(pairs["verdict"].notna().sum()),
        "model_labelled": int((pairs["role"] == "model").sum()),
        "false_negatives": _positive_rate(sample),
        "by_hardness": {third: _positive_rate(sample[sample["hardness"] == third]) for third in draw.HARDNESS},
        "by_slice": _rates_by_slice(sample),
        "suspects": _rates_by_sign(pairs[pairs["drawn"] == "suspect"]),
        "disagreement": proportion(len(disputed), len(seen_by_several)),
        "positive_after_adjudication": proportion(int((adjudicated["verdict"] == "positive").sum()), len(adjudicated)),
        "open_disputes": len(open_disputes),
        "held_out_verdicts": int(decided[PAIR].isin(record["held_out"]).any(axis=1).sum()),
        "suppliers": record["suppliers"],
    }
    _write(audit, result, open_disputes)
    return result


def _write(audit: folder.Audit, result: dict[str, Any], open_disputes: set[str]) -> None:
    record = audit.record
    storage = audit.storage
    with storage.locked():
        if open_disputes:
            open_pairs = [pair for pair in record["pairs"] if pair["pair"] in open_disputes]
            storage.write(folder.DISPUTES, review_page(record["id"], open_pairs, "adjudicator"))
        elif folder.DISPUTES in storage.names():
            storage.delete(folder.DISPUTES)
        name = f"Audit of {record['mined'].removesuffix('.record.json')}"
        storage.write(folder.REPORT, page("audit.html", name=name, result=result, spelled=describe_proportion))
        storage.write(folder.RESULT, to_json(result))


def _seen_by_several(pairs: pd.DataFrame, lines: pd.DataFrame, two_views: bool) -> pd.DataFrame:
    """Return the pairs that more than one person has reviewed, with their number of `distinct_verdicts`."""
    by_people = verdicts.latest(lines, two_views).query("role == 'person'")
    counts = by_people.groupby(PAIR)["verdict"].agg(people="size", distinct_verdicts="nunique")
    return pairs.merge(counts[counts["people"] > 1].reset_index(), on=PAIR)


def _rates_by_slice(sample: pd.DataFrame) -> dict[Any, dict[Any, Any]]:
    slices = pd.DataFrame(sample["slices"].tolist(), sample.index)
    return {name: {value: _positive_rate(pairs) for value, pairs in sample.groupby(slices[name])} for name in slices}


def _rates_by_sign(suspects: pd.DataFrame) -> dict[str, Any]:
    rates = {"all": _positive_rate(suspects)}
    for sign in draw.SIGNS:
        shows_sign = [sign in signs for signs in suspects["signs"]]
        rates[sign] = _positive_rate(suspects.loc[shows_sign])
    return rates


def _positive_rate(pairs: pd.DataFrame) -> dict[str, Any]:
    """Return the proportion of positives among the decided pairs. Unknown and disputed ones are counted apart."""
    counts = {verdict: int((pairs["verdict"] == verdict).sum()) for verdict in verdicts.VERDICTS}
    return proportion(counts["positive"], counts["positive"] + counts["negative"]) | {"unknown": counts["unknown"]}
