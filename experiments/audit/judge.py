"""A user's function as a reviewer."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from hardneg.experiments.audit import items
from hardneg.experiments.audit.folder import Audit
from hardneg.experiments.data.verdict_rows import PAIR
from hardneg.experiments.data.views import Progress
from hardneg.miners import InputError

ANSWERS = {True: "positive", False: "negative", None: "unknown"}


def ask(audit: Audit, name: str, function: Callable[[items.Item, items.Item], Any], progress: Progress) -> int:
    """Each answer is kept at once, and a pair that this judge has answered is not asked again."""
    with audit.storage.locked():
        lines, count = audit.lines(), 0
        done = set(lines.loc[(lines["role"] == "model") & (lines["reviewer"] == name), PAIR].itertuples(index=False))
        for number, pair in enumerate(audit.content["pairs"], 1):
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
                line = dict(zip(PAIR, ids, strict=True)) | {"verdict": verdict, "reviewer": name, "role": "model"}
                audit.write_lines(pd.DataFrame([line]))
                count += 1
            progress("judging", number, len(audit.content["pairs"]))
    return count
