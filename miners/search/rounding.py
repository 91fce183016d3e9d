"""Compiled loops that round rows to integers, in the layout that the scan multiplies."""

import numpy as np

from hardneg.miners.search.kernels import VNNI, kernel, summing_kernel

LENGTH = 32_000.0  # of a row in 16 bits: each entry fits, and each product fits 31
RUN = 16  # the most pairs of bytes whose products are summed in 16 bits
RUN_LENGTH = 178.0  # of those bytes, so that the sum fits even after rounding
PAIR_SIZE = 126.9  # the most that two neighbouring bytes may add up to, for the same reason
LIFT = 128  # makes a reference's bytes unsigned, as the processor wants them


@summing_kernel
def round_rows(
    rows: np.ndarray,
    factors: np.ndarray,
    order: np.ndarray,
    centre: np.ndarray,
    pull: np.ndarray,
    run: int,
    lift: int,
    first: int,
    last: int,
    panels: np.ndarray,
    measures: np.ndarray,
) -> None:
    """Centre, scale and round the rows of panels `first` to `last`: to 16 bits or, given a `run`, to bytes.

    `measures` gets each centred row's norm and its product with `pull`, what 1 is worth once it is rounded, and, in
    those units, the norm of what the rounding lost and the sum of its entries.
    """
    width, (count, height) = rows.shape[1], panels.shape[1:]
    room = count // (run + 1) * run * 4 if run else count * 2
    centred, rounded = np.zeros(room), np.zeros(room, np.int16)
    words = np.empty(count, np.int32) if run else rounded.view(np.int32)
    for at in range(first * height, min(last * height, len(order))):
        row, factor = order[at], factors[order[at]]
        square = product = residual = total = 0.0
        for d in range(width):
            centred[d] = rows[row, d] * factor - centre[d]
            square += centred[d] * centred[d]
            product += centred[d] * pull[d]
        step = _byte_step(centred, run) if run else np.sqrt(square) / LENGTH
        scale = 1 / step if square > 0 else 0.0
        for d in range(width):
            whole = np.rint(centred[d] * scale)
            rounded[d] = np.int32(whole)
            residual += (centred[d] * scale - whole) ** 2
            total += whole
        if run:
            _pack_bytes(rounded, run, lift, words)
        panel, place = at // height, at % height
        for d in range(count):
            panels[panel, d, place] = words[d]
        for kind, value in enumerate((np.sqrt(square), product, step * (square > 0), np.sqrt(residual), total)):
            measures[kind, at] = value


@summing_kernel
def _byte_step(row: np.ndarray, run: int) -> float:
    """The least worth of 1 at which no product overflows: of a pair with two lifted bytes, or of two runs."""
    largest = square = 0.0
    if VNNI:  # which sums in 32 bits, so a row is one run, and its entries need only fit
        for at in range(len(row)):
            largest, square = max(largest, abs(row[at])), square + row[at] * row[at]
        return max(largest / PAIR_SIZE, np.sqrt(square) / LENGTH)
    sums = np.zeros(RUN)
    for start in range(0, len(row), 2 * run):
        total = 0.0
        for at in range(run):
            one, other = row[np.uint64(start + at)], row[np.uint64(start + run + at)]
            total += one * one + other * other
            sums[at] = max(sums[at], abs(one) + abs(other))
        square = max(square, total)
    for at in range(run):
        largest = max(largest, sums[at])
    return max(largest / PAIR_SIZE, np.sqrt(square) / RUN_LENGTH)


@kernel
def _pack_bytes(rounded: np.ndarray, run: int, lift: int, words: np.ndarray) -> None:
    """Two runs lie side by side, in the halves of `run` words. A word before them undoes the other side's lift."""
    for part in range(len(words) // (run + 1)):
        start, head, low, high = 4 * run * part, (run + 1) * part, 0, 0
        for at in range(run):
            a, b = rounded[np.uint64(start + at)], rounded[np.uint64(start + run + at)]
            c, d = rounded[np.uint64(start + 2 * run + at)], rounded[np.uint64(start + 3 * run + at)]
            low, high = low + a + b, high + c + d
            word = (a + lift) & 255 | ((b + lift) & 255) << 8 | ((c + lift) & 255) << 16 | (d + lift) << 24
            words[np.uint64(head + 1 + at)] = word
        words[head] = (-LIFT * low) & 65_535 | (-LIFT * high) << 16
