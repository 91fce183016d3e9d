"""Has a user's function review an audit's pairs."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from hardneg.experiments.audit.folder import Audit
from hardneg.experiments.audit.items import Item
from hardneg.experiments.data.verdict_rows import PAIR
from hardneg.experiments.data.verdicts import VERDICTS
from hardneg.experiments.data.views import Progress
from hardneg.miners import InputError

VERDICT_BY_ANSWER = {True: "positive", False: "negative", None: "unknown"}

Judge = Callable[[Item, Item], Any]


def ask(audit: Audit, name: str, judge: Judge, progress: Progress) -> int:
    """Add a judge's verdicts on the pairs that it has not answered yet. Each is written to the ledger at once.

    Args:
        audit: The audit.
        name: The judge's name in the ledger.
        judge: Takes an anchor and a candidate. It returns positive, negative or unknown; or True, False or None.
        progress: Is told of each pair.

    Returns:
        The number of verdicts that were added.

    Raises:
        InputError: If the judge fails, or returns anything else.
    """
    pairs = audit.record["pairs"]
    count = 0
    with audit.storage.locked():
        lines = audit.lines()
        own_lines = lines[(lines["role"] == "model") & (lines["reviewer"] == name)]
        answered = set(own_lines[PAIR].itertuples(index=False))
        for number, pair in enumerate(pairs, 1):
            ids = (pair["anchor_id"], pair["candidate_id"])
            if ids not in answered:
                verdict = _verdict(judge, name, ids, pair["items"])
                line = dict(zip(PAIR, ids, strict=True)) | {"verdict": verdict, "reviewer": name, "role": "model"}
                audit.write_lines(pd.DataFrame([line]))
                count += 1
            progress("judging", number, len(pairs))
    return count


def _verdict(judge: Judge, name: str, ids: tuple[str, str], items: dict[str, Any]) -> str:
    try:
        answer = judge(_item(items["anchor"]), _item(items["candidate"]))
    except Exception as error:
        raise InputError(f"{name} failed on the pair {ids}: {error!r}. Its earlier answers are kept.") from error
    if hasattr(answer, "item"):  # a scalar of numpy or torch
        answer = answer.item()
    verdict = VERDICT_BY_ANSWER[answer] if isinstance(answer, bool | None) else str(answer).strip().lower()
    if verdict not in VERDICTS:
        raise InputError(
            f"{name} answered {answer!r} for the pair {ids}. "
            "A judge returns positive, negative or unknown; or True, False or None."
        )
    return verdict


def _item(stored: dict[str, Any]) -> Item:
    return Item(stored["id"], stored["content"], stored["row"])
