from tests.support.servers import command
from tests.support.soak import soak


def test_a_short_soak(tiny_folders):
    with command("--model", tiny_folders["e2b"], "--cache-size", "8M") as client:
        outcomes, _ = soak(client, 300)
    assert outcomes == {"same": 210, "cancelled": 60, "refused": 30}
