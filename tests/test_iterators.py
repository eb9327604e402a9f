import threading

import pytest

from trust_jax.iterators import grouped, prefetch


def test_it_works_ahead_but_only_so_far():
    made, far_enough = [], threading.Event()

    def items():
        for item in range(10):
            made.append(item)
            if item == 2:
                far_enough.set()
            yield item

    stream = prefetch(items(), depth=2)
    assert next(stream) == 0
    assert far_enough.wait(60) and made == [0, 1, 2]
    assert list(stream) == list(range(1, 10))


def test_a_group_that_an_error_cuts_short_comes_before_the_error():
    stream = grouped((4 // item for item in (1, 2, 4, 0)), 2)
    assert (next(stream), next(stream)) == ([4, 2], [1])
    with pytest.raises(ZeroDivisionError):
        next(stream)


def test_an_error_comes_after_the_items_before_it():
    stream = prefetch(1 / item for item in (1, 2, 0, 4))
    assert (next(stream), next(stream)) == (1, 0.5)
    with pytest.raises(ZeroDivisionError):
        next(stream)
