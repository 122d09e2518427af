from tests.support.sites import OneMachine
from tests.system.chaos import CHEAP, Chaos


def test_random_faults_lose_nothing_and_leak_nothing(service):
    chaos = Chaos(OneMachine(service), seed=0)
    done = chaos.run(20, CHEAP)
    chaos.assert_nothing_is_left()
    assert done["kill_rank"] > 0
    assert chaos.checked > 0
