"""Ray is only ever started in a network namespace that has nothing but loopback."""

import subprocess
import sys
from importlib.util import find_spec

import pytest

# The process namespace ends whatever is left of Ray with the test.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
ISOLATED += ["sh", "-c", 'ip link set lo up && "$@"', "sh"]


def can_isolate():
    try:
        return subprocess.run([*ISOLATED, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


@pytest.mark.skipif(not find_spec("ray"), reason="the ray extra is not installed")
def test_two_replicas_behind_one_address(tiny_folders, pytestconfig):
    if not can_isolate():
        pytest.skip("cannot make a network namespace with unshare and ip")
    scenario = [sys.executable, "-m", "tests.cluster.scenario", tiny_folders["e2b"]]
    subprocess.run([*ISOLATED, *scenario], cwd=pytestconfig.rootpath, timeout=400, check=True)
