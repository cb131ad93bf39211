"""SOAK_SECONDS=1200 makes these the long run."""

import os

import pytest

from helpers import costly
from helpers.harness import Server, until
from helpers.soak import COSTLY_CLIENTS, FLAGS, MEMORY_LIMIT, expected_answers, soak

pytestmark = pytest.mark.serial

SECONDS = float(os.environ.get("SOAK_SECONDS", "10"))
GAUGES = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]


@pytest.fixture(scope="module")
def soaked(model):
    with Server(model, *FLAGS) as server:
        yield server, expected_answers(server)


def test_rough_clients_get_their_answers_and_leave_nothing_behind(soaked):
    server, known = soaked
    outcome = soak(server, known, SECONDS, clients=256, costly_clients=0)
    until(lambda: not any(map(server.metric, GAUGES)) and not costly.workers(server))
    assert len(outcome.kinds) == 5 and server.metric("num_preemptions_total") > 0
    assert max(outcome.memory[50:]) <= max(outcome.memory[:50]) + (8 << 20)


def test_costly_requests_among_them_change_no_answer_and_stay_within_the_limit(soaked):
    server, known = soaked
    outcome = soak(server, known, SECONDS, clients=16, costly_clients=COSTLY_CLIENTS)
    until(lambda: not any(map(server.metric, GAUGES)) and not costly.workers(server))
    assert outcome.costly_statuses[400] and set(outcome.costly_statuses) <= {None, 200, 400, 413, 429}
    assert max(*outcome.memory, server.peak_bytes()) <= MEMORY_LIMIT
