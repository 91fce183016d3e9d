"""One-to-one matching by an auction over short lists of candidates (Bertsekas, 1988)."""

from collections.abc import Callable

import numpy as np

from hardneg.miners.compilation import CompileThreshold

ATTEMPTS = 12  # how often the rows without a match may bid
TOLERANCE_GROWTH = 3.0  # from one attempt to the next
RAISES_PER_TOLERANCE = 256  # the least raise grows with the tolerance, so that this many of them use it up

# These three are multiples of the scores' range.
PRECISION = 2e-4  # the least raise of a bid, and the first attempt's tolerance
MAX_BLUR = 1 / 32  # the most noise in a repeated search
GIVE_UP_DEPTH = 8  # a row stays unmatched if all its net values are this far below the lowest listed value

ScoredLists = tuple[np.ndarray, np.ndarray]  # [rows, K] columns padded with -1, and their values, best first

_compiler = CompileThreshold(worth=2e4)


def auction(
    first: ScoredLists, beyond: np.ndarray, search: Callable[..., ScoredLists], columns: int, span: float
) -> np.ndarray:
    """Give each row a column of its own, so that the total value is close to the largest possible.

    Rows bid for the columns in their lists, which raises those columns' prices. A column's net value to a row is its
    value less its price. A row drops out when a column outside its list might have a higher net value than any in it.
    It then gets a new list from `search`, and bids again. Each attempt tolerates a worse choice than the one before,
    so that every contest ends. Only listed pairs are ever returned.

    Args:
        first: Each row's first list: its best allowed columns, and their values.
        beyond: [rows] an upper bound on the value of the columns that are not in each row's list.
        search: `search(rows, prices, blur)` returns new lists for these rows: the best allowed columns by net value,
            and those net values. It adds noise of up to `blur`, so that rows which are alike spread over the columns.
        columns: How many columns there are.
        span: About the range of all values.

    Returns:
        [rows] each row's column, or -1 if it got none.
    """
    lists = np.array(first[0], np.int32)
    values = np.array(first[1], np.float64)
    beyond = np.array(beyond, np.float64)  # prices only rise, so it stays a bound
    prices = np.zeros(columns)
    owners = np.full(columns, -1)
    matches = np.full(len(lists), -1)
    bidders = np.flatnonzero(lists[:, 0] >= 0)
    floor = values[np.isfinite(values)].min(initial=np.inf) - GIVE_UP_DEPTH * span
    bid = _compiler.choose(_bid, lists.size)
    for attempt in range(ATTEMPTS):
        tolerance = span * PRECISION * TOLERANCE_GROWTH**attempt
        least_raise = max(span * PRECISION, tolerance / RAISES_PER_TOLERANCE)
        limits = np.maximum(beyond - tolerance, floor)
        dropped = bid(bidders, lists, values, limits, least_raise, prices, owners, matches)
        if not len(dropped) or attempt == ATTEMPTS - 1:
            break
        bidders = dropped[beyond[dropped] > floor]  # a new list would not help the others
        if len(bidders):
            new_lists, net_values = search(bidders, prices, min(tolerance, span * MAX_BLUR))
            lists[bidders] = new_lists
            values[bidders] = net_values + prices[new_lists]
            beyond[bidders] = net_values[:, -1]
    return matches


def _bid(
    bidders: np.ndarray,
    lists: np.ndarray,
    values: np.ndarray,
    limits: np.ndarray,
    least_raise: float,
    prices: np.ndarray,
    owners: np.ndarray,
    matches: np.ndarray,
) -> np.ndarray:
    """Let each bidder bid, and then each row that it outbids. This runs as plain Python or under numba.

    It updates `prices`, `owners` and `matches` in place, and returns the rows with no net value above their limit.
    """
    dropped = np.empty(len(bidders), np.int64)
    dropped_count = 0
    for bidder in bidders:
        row = bidder
        while row >= 0:
            choice = -1
            best = limits[row]
            second_best = limits[row]
            for rank in range(lists.shape[1]):
                net_value = values[row, rank] - prices[lists[row, rank]]
                if net_value > best:
                    choice = lists[row, rank]
                    second_best = best
                    best = net_value
                elif net_value > second_best:
                    second_best = net_value
            matches[row] = choice
            if choice < 0:
                dropped[dropped_count] = row
                dropped_count += 1
                break
            prices[choice] += best - second_best + least_raise
            outbid = owners[choice]
            owners[choice] = row
            row = outbid
    return dropped[:dropped_count]
