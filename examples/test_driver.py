import pytest


@pytest.mark.parametrize("mode", ["simple", "both"])
def test_the_driver_outlives_its_peer(system, mode):
    host = {"mode": mode, "cmdline": "quiet mbox_pp.timeout_ms=100000"}
    run = system(guest={"host": host}, link={"mcu": {"guests": ["host"], "scripted": True}})
    peer = run.peer("mcu")
    for answers in (3, 5):
        run["host"].run("echo run > /proc/mbox_pp/control &", timeout=120)
        for _ in range(answers):
            peer.send(0, peer.receive(0))
        peer.wait(0)
        peer.restart()
        run["host"].wait_for(f"gave up after {answers} iterations: the peer left")
