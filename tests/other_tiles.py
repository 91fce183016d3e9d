"""Prints the tile's assembly (`compile`), or checks the tile that the given processor features select."""

import sys

import numba
import numpy as np
from llvmlite import ir
from numba.core import codegen


def portable(b, name, result, *arguments):
    """Intel's definitions of `vpmaddubsw` and `vpdpbusd`: unsigned bytes times signed ones, summed by 2 or 4."""
    if "x86" not in name:
        return real_call(b, name, result, *arguments)
    start, octets = arguments[:-2], ir.VectorType(ir.IntType(8), result.count * result.element.width // 8)
    unsigned, signed = (b.bitcast(factor, octets) for factor in arguments[-2:])
    wide, sums = (ir.VectorType(ir.IntType(32), count) for count in (signed.type.count, result.count))
    products, step = b.mul(b.zext(unsigned, wide), b.sext(signed, wide)), wide.count // sums.count
    total = start[0] if start else sums([0] * sums.count)
    for first in range(step):
        total = b.add(total, b.shuffle_vector(products, products, sums(list(range(first, wide.count, step)))))
    if start:
        return total
    for test, limit in (">", sums([32_767] * sums.count)), ("<", sums([-32_768] * sums.count)):
        total = b.select(b.icmp_signed(test, total, limit), limit, total)
    return b.trunc(total, result)


if __name__ == "__main__" and sys.argv[1] == "compile":
    from hardneg.miners.search.kernels import _tile

    tile = numba.njit("i8(UniTuple(i8, 4), i8, UniTuple(i8, 4), i8, i8)")(lambda a, b, c, d, e: _tile(a, b, c, d, e))
    print(tile.inspect_asm(tile.signatures[0]))
elif __name__ == "__main__":
    numba.njit(lambda: 0)()  # numba settles on the real processor
    real_features, codegen.get_host_cpu_features = codegen.get_host_cpu_features, lambda: sys.argv[1]
    from hardneg.miners.search import exact, kernels
    from tests import test_search

    codegen.get_host_cpu_features, real_call, kernels._call = real_features, kernels._call, portable
    exact._screen_compiler.worth = exact.SMALL = 0
    rng = np.random.default_rng(0)
    for metric in test_search.METRICS:
        for exact._bytes_pay in (lambda *_: False, lambda *_: True):
            test_search.assert_exact(rng.standard_normal((50, 137)), rng.standard_normal((5000, 137)), 20, metric)
            test_search.assert_sifted(rng.standard_normal((50, 37)), rng.standard_normal((5000, 37)), 20, metric, rng)
    test_search.test_bytes_do_not_overflow_on_the_largest_products("signs", 257)
    assert (kernels.COLUMNS == 32, kernels.VNNI) == ("512" in sys.argv[1], "vnni" in sys.argv[1])
