import math
import weakref
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from heteps.errors import LinkError
from heteps.transport.clock import awake
from heteps.transport.pool import Pool
from heteps.transport.threads import DaemonExecutor
from heteps.transport.watchdog import Timer, cut_overdue
from tests.support.commands import DEADLINE, until


@pytest.fixture
def no_standstill(monkeypatch):
    """A pause of this process, as for garbage collection, would excuse every caller for a while."""
    monkeypatch.setattr(awake, "stood_still", lambda seconds: False)


@given(st.lists(st.integers(1, 100) | st.none(), max_size=40))
def test_a_pool_never_holds_more_than_it_may_lend(steps):
    pool, lent, made = Pool(2, 120), [], weakref.WeakValueDictionary()
    for size in steps:
        if size is None:
            if lent:
                pool.give_back(lent.pop(0))
        elif len(lent) < 2 or sum(loan.block.size for loan in lent) + size <= 120:
            lent.append(pool.borrow(size, 0))
            made[id(lent[-1].block)] = lent[-1].block
            assert lent[-1].block.size >= size and len({id(loan.block) for loan in lent}) == len(lent)
        else:
            with pytest.raises(LinkError, match="no room"):
                pool.borrow(size, 0)
        assert len(made) <= 2 or sum(block.size for block in made.values()) <= 120


def test_a_block_is_used_again_but_never_lent_twice():
    pool = Pool(2, 0)
    loan = pool.borrow(100, 0)
    pool.give_back(loan)
    assert pool.borrow(80, 0).block is loan.block
    pool.give_back(loan)
    assert pool.borrow(80, 0).block is not loan.block


def test_a_cut_connection_loses_its_block_only_once_nothing_writes_to_it(no_standstill):
    pool, cuts = Pool(1, 0), []
    watched = Timer(lambda: cuts.append(True))
    watched.loan = pool.borrow(100, 0)
    cut_overdue({watched}, math.inf)
    with pytest.raises(LinkError):
        pool.borrow(100, 0)
    watched.loan.answered = True
    cut_overdue({watched}, math.inf)
    assert cuts and pool.borrow(100, 0).block is watched.loan.block


@pytest.mark.parametrize(("silences", "cut"), [((6, 6), [0, 1]), ((6, 1), []), ((31, 1), [0])])
def test_a_slow_caller_hogs_its_block_only_if_no_other_makes_progress(silences, cut, no_standstill):
    pool, cuts = Pool(2, 0), []
    timers = [Timer(partial(cuts.append, index)) for index in range(2)]
    for timer, silence in zip(timers, silences, strict=True):
        timer.admitted, timer.loan, timer.since = True, pool.borrow(100, 0), 100 - silence
    waiting = DaemonExecutor().submit(pool.borrow, 100, DEADLINE)
    until(lambda: pool.waiting)
    cut_overdue(set(timers), 100)
    pool.give_back(timers[0].loan)
    assert sorted(cuts) == cut and waiting.result(DEADLINE)
