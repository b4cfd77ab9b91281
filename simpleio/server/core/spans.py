"""Sets of sequence numbers, as sorted half-open spans. Acks come in runs, so most sets are one span.

No set is changed in place.
"""

from collections.abc import Iterator
from itertools import chain

Spans = list[tuple[int, int]]


def of(numbers: list[int]) -> Spans:
    """``numbers`` are distinct."""
    if numbers and max(numbers) - min(numbers) + 1 == len(numbers):
        return [(min(numbers), max(numbers) + 1)]
    return union([(n, n + 1) for n in numbers], [])


def below(end: int) -> Spans:
    return [(1, end)] if end > 1 else []


def union(a: Spans, b: Spans) -> Spans:
    merged: Spans = []
    for start, end in sorted(a + b):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged


def minus(a: Spans, b: Spans) -> Spans:
    if not a or not b or b[-1][1] <= a[0][0]:
        return a
    rest: Spans = []
    at = 0
    for start, end in a:
        while at < len(b) and b[at][0] < end:
            if b[at][0] > start:
                rest.append((start, b[at][0]))
            start = max(start, b[at][1])
            if start >= end:
                break
            at += 1
        if start < end:
            rest.append((start, end))
    return rest


def both(a: Spans, b: Spans) -> Spans:
    return minus(a, minus(a, b))


def first(spans: Spans, count: int) -> Spans:
    """The lowest ``count`` numbers."""
    head: Spans = []
    for start, end in spans:
        if count <= 0:
            break
        head.append((start, min(end, start + count)))
        count -= end - start
    return head


def each(spans: Spans) -> Iterator[int]:
    return chain.from_iterable(range(start, end) for start, end in spans)
