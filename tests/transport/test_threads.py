import threading

import pytest

from heteps.transport.threads import DaemonExecutor
from tests.support.commands import DEADLINE


def three_at_once(executor):
    meeting = threading.Barrier(3)

    def meet():
        meeting.wait(DEADLINE)
        return threading.current_thread()

    return {future.result(DEADLINE) for future in [executor.submit(meet) for _ in range(3)]}


def have_ended(threads):
    for thread in threads:
        thread.join(DEADLINE)
    return not any(thread.is_alive() for thread in threads)


def test_lasting_threads_serve_again_until_the_shutdown():
    executor = DaemonExecutor(lasting=True)
    threads = three_at_once(executor)
    with pytest.raises(ZeroDivisionError):
        executor.submit(lambda: 1 / 0).result(DEADLINE)
    assert len(threads) == 3 and all(three_at_once(executor) == threads for _ in range(20))
    busy = executor.submit((go_on := threading.Event()).wait, DEADLINE)
    executor.shutdown()
    go_on.set()
    assert busy.result(DEADLINE) and have_ended(threads)


def test_other_threads_end_with_their_tasks():
    assert have_ended(three_at_once(DaemonExecutor()))
