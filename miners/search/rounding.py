"""Compiled loops that round rows to integers, in the layout that `kernels.py` describes.

Each row has its own *step*: the real value that the integer 1 stands for. It is as small as it can be, for precision,
while no product or sum overflows.

A *run* is the bytes whose products are summed together in 16 bits, on a processor without VNNI: `run` pairs of them.
A segment holds two runs side by side, one in the low half of each word and one in the high half.
"""

import numpy as np

from hardneg.miners.search.kernels import VNNI, kernel, summing_kernel

MAX_ROW_NORM = 32_000.0  # in steps. Each entry then fits in 16 bits, and each dot product in 31
MAX_RUN = 16  # the most pairs of bytes in a run
MAX_RUN_NORM = 178.0  # in steps. The dot product of two runs then fits in 16 bits, even after rounding
MAX_PAIR_SUM = 126.9  # in steps. The dot product of a pair of bytes with a lifted pair then fits in 16 bits
LIFT = 128  # makes a reference's bytes unsigned, as the processor wants them


@summing_kernel
def round_rows(
    rows: np.ndarray,
    factors: np.ndarray,
    order: np.ndarray,
    centre: np.ndarray,
    bias_direction: np.ndarray,
    run: int,
    lift: int,
    first_panel: int,
    end_panel: int,
    panels: np.ndarray,
    statistics: np.ndarray,
) -> None:
    """Scale, centre and round the rows of some panels.

    Args:
        rows: [N, D] vectors.
        factors: [N] their `Vectors.factors`.
        order: [N] which row goes to each position in the panels.
        centre: [D] what to subtract from each scaled row.
        bias_direction: [D] what to take each centred row's dot product with.
        run: The words of bytes in a segment, or 0 to round to 16 bits.
        lift: What to add to each byte: `LIFT` for references, and 0 for queries.
        first_panel: The first panel to fill.
        end_panel: The panel after the last one to fill.
        panels: [panels, words, rows in a panel] int32, which receives the rounded rows.
        statistics: [5, positions] float64, which receives the other fields of `integer_screens.RoundedRows`.
    """
    width = rows.shape[1]
    word_count, panel_size = panels.shape[1:]
    padded_width = word_count // (run + 1) * run * 4 if run else word_count * 2
    centred = np.zeros(padded_width)
    rounded = np.zeros(padded_width, np.int16)
    words = np.empty(word_count, np.int32) if run else rounded.view(np.int32)
    for position in range(first_panel * panel_size, min(end_panel * panel_size, len(order))):
        row = order[position]
        factor = factors[row]
        squared_norm = 0.0
        product = 0.0
        for dimension in range(width):
            centred[dimension] = rows[row, dimension] * factor - centre[dimension]
            squared_norm += centred[dimension] * centred[dimension]
            product += centred[dimension] * bias_direction[dimension]
        step = _byte_step(centred, run) if run else np.sqrt(squared_norm) / MAX_ROW_NORM
        scale = 1 / step if squared_norm > 0 else 0.0
        squared_residual = 0.0
        total = 0.0
        for dimension in range(width):
            integer = np.rint(centred[dimension] * scale)
            rounded[dimension] = np.int32(integer)
            squared_residual += (centred[dimension] * scale - integer) ** 2
            total += integer
        if run:
            _pack_bytes(rounded, run, lift, words)
        panel = position // panel_size
        place = position % panel_size
        for word in range(word_count):
            panels[panel, word, place] = words[word]
        statistics[0, position] = np.sqrt(squared_norm)
        statistics[1, position] = product
        statistics[2, position] = step if squared_norm > 0 else 0.0
        statistics[3, position] = np.sqrt(squared_residual)
        statistics[4, position] = total


@summing_kernel
def _byte_step(row: np.ndarray, run: int) -> float:
    """Return the smallest step at which no dot product overflows: of a pair with two lifted bytes, or of two runs."""
    largest = 0.0
    squared_norm = 0.0
    if VNNI:  # it sums in 32 bits, so a row is one segment, and its entries need only fit in bytes
        for dimension in range(len(row)):
            largest = max(largest, abs(row[dimension]))
            squared_norm = squared_norm + row[dimension] * row[dimension]
        return max(largest / MAX_PAIR_SUM, np.sqrt(squared_norm) / MAX_ROW_NORM)
    pair_sums = np.zeros(MAX_RUN)
    for start in range(0, len(row), 2 * run):
        run_squared_norm = 0.0
        for pair in range(run):
            first = row[np.uint64(start + pair)]
            second = row[np.uint64(start + run + pair)]
            run_squared_norm += first * first + second * second
            pair_sums[pair] = max(pair_sums[pair], abs(first) + abs(second))
        squared_norm = max(squared_norm, run_squared_norm)
    for pair in range(run):
        largest = max(largest, pair_sums[pair])
    return max(largest / MAX_PAIR_SUM, np.sqrt(squared_norm) / MAX_RUN_NORM)


@kernel
def _pack_bytes(rounded: np.ndarray, run: int, lift: int, words: np.ndarray) -> None:
    """Write a `rounded` row into `words`, as segments of bytes.

    A query's header holds the 16-bit values at which the sums of the two runs start. They undo the references' lift.
    """
    for segment in range(len(words) // (run + 1)):
        start = 4 * run * segment
        header = (run + 1) * segment
        low_total = 0
        high_total = 0
        for pair in range(run):
            first = rounded[np.uint64(start + pair)]
            second = rounded[np.uint64(start + run + pair)]
            third = rounded[np.uint64(start + 2 * run + pair)]
            fourth = rounded[np.uint64(start + 3 * run + pair)]
            low_total = low_total + first + second
            high_total = high_total + third + fourth
            word = (first + lift) & 0xFF
            word |= ((second + lift) & 0xFF) << 8
            word |= ((third + lift) & 0xFF) << 16
            word |= (fourth + lift) << 24
            words[np.uint64(header + 1 + pair)] = word
        words[header] = (-LIFT * low_total) & 0xFFFF | (-LIFT * high_total) << 16
