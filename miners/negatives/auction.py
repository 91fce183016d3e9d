"""One-to-one matching by an auction over short lists of candidates (Bertsekas, 1988)."""

from collections.abc import Callable

import numpy as np

from hardneg.miners.compilation import CompileThreshold

PRECISION = 2e-4  # the least raise of a bid, as a share of the scores' range
ROUNDS = 12

ScoredLists = tuple[np.ndarray, np.ndarray]  # candidates padded with -1, and their values, best first

_compiler = CompileThreshold(worth=2e4)


def auction(
    first: ScoredLists, beyond: np.ndarray, search: Callable[..., ScoredLists], columns: int, span: float
) -> np.ndarray:
    """A distinct column for each row, or -1, with a total close to the largest possible.

    `first` is each row's best allowed columns, no other is worth more than `beyond`, and `span` is about the range
    of all scores. A row whose list has become dearer than what lay beyond it drops out. `search(rows, prices, blur)`
    then gives it the best allowed columns by score less price, with noise of up to `blur`, so that rows which are
    alike spread over the columns. Each round tolerates a worse choice than the one before, so that every contest
    ends. Only listed pairs are ever returned.
    """
    lists, values = np.array(first[0], np.int32), np.array(first[1], np.float64)
    beyond = np.array(beyond, np.float64)  # prices only rise, so it stays a bound
    prices, owners = np.zeros(columns), np.full(columns, -1)
    matches, waiting = np.full(len(lists), -1), np.flatnonzero(lists[:, 0] >= 0)
    floor = values[np.isfinite(values)].min(initial=np.inf) - 8 * span
    bid = _compiler.choose(_bid, lists.size)
    for attempt in range(ROUNDS):
        tolerance = span * PRECISION * 3.0**attempt
        step = max(span * PRECISION, tolerance / 256)
        limits = np.maximum(beyond - tolerance, floor)
        waiting = bid(waiting, lists, values, limits, step, prices, owners, matches)
        if not len(waiting) or attempt == ROUNDS - 1:
            break
        if len(stale := waiting[beyond[waiting] > floor]):
            lists[stale], net = search(stale, prices, min(tolerance, span / 32))
            values[stale], beyond[stale] = net + prices[lists[stale]], net[:, -1]
        waiting = stale
    return matches


def _bid(
    waiting: np.ndarray,
    lists: np.ndarray,
    values: np.ndarray,
    limits: np.ndarray,
    step: float,
    prices: np.ndarray,
    owners: np.ndarray,
    matches: np.ndarray,
) -> np.ndarray:
    """Let the waiting rows bid, and those that they displace. Returns the rows with nothing above their limit."""
    dropped, count = np.empty(len(waiting), np.int64), 0
    for row in waiting:
        while row >= 0:
            choice, best, second = -1, limits[row], limits[row]
            for at in range(lists.shape[1]):
                net = values[row, at] - prices[lists[row, at]]
                if net > best:
                    choice, best, second = lists[row, at], net, best
                elif net > second:
                    second = net
            matches[row] = choice
            if choice < 0:
                dropped[count], count = row, count + 1
                break
            prices[choice] += best - second + step
            owners[choice], row = row, owners[choice]
    return dropped[:count]
