"""Stands for any long program. ``python primes.py LIMIT`` counts the primes below LIMIT."""

import math
import sys

STEP = 250_000

limit, count = int(sys.argv[1]), 0
if limit < 2:
    sys.exit("the limit must be at least 2")
for start in range(2, limit, STEP):
    end = min(start + STEP, limit)
    is_prime = bytearray([1]) * (end - start)
    for factor in range(2, math.isqrt(end) + 1):
        first = max(factor * factor - start, -start % factor)
        is_prime[first::factor] = bytes(len(is_prime[first::factor]))
    count += is_prime.count(1)
    print(f"{100 * end // limit}%: {count:,} below {end:,}")
print(f"{count:,} primes")
