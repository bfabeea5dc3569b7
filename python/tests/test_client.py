"""The client, with small guests that run on any KVM."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import pytest
import tomli_w

import tandem

SCRIPTED = {"mcu": {"guests": ["a"], "scripted": True}}


def test_a_peer_exchanges_words_and_sees_a_restart(system, node):
    run = system(guest={"a": node("await:1 send:1 await:1")}, link=SCRIPTED)
    peer = run.peer("mcu")
    peer.send(0, 41)
    peer.wait(0, "tx_done")
    assert peer.receive(0) == peer.word(0) == 42
    assert run["a"].wait_for(re.compile(r"word (\d+)\n"))[1] == "41"
    before = peer.attachments()
    run["a"].restart()
    assert peer.attachments() == before + 1
    assert run["a"].counters()["boots"] == 2


def test_a_peer_that_has_left_can_only_join(system, node):
    run = system(guest={"a": node("echo:1")}, link=SCRIPTED)
    with run.peer("mcu") as peer, pytest.raises(tandem.Error, match="taken|two ends"):
        run.peer("mcu")
    with pytest.raises(tandem.Error, match="joined no link"):
        peer.send(0, 1)
    peer.join()
    with pytest.raises(tandem.TimedOut):
        peer.receive(3, timeout=0.01)
    with pytest.raises(tandem.Error, match="no link .other. with"):
        run.peer("other")


def test_two_guests_share_memory_of_any_size(system, node):
    run = system(guest={"a": node(""), "b": node("")}, link={"l": {"guests": ["a", "b"]}})
    data = os.urandom(10_000)
    run["a"].write_memory((2 << 20) - len(data), data)
    with pytest.raises(tandem.Error):
        run["a"].write_memory((2 << 20) - 9000, bytes(9001))
    assert run["b"].read_memory(0, 2 << 20).endswith(data)


def test_a_wait_starts_where_the_last_ended_and_a_failed_one_loses_nothing(system, node):
    guest = system(guest={"a": node("say:one say:twö")})["a"]
    guest.wait_for("one\n")
    with pytest.raises(tandem.TimedOut, match="a did not print 'one'"):
        guest.wait_for("one", timeout=0.05)
    assert guest.wait_for("twö").start() == 0


def test_a_socket_that_does_not_listen_yet_is_waited_for(system, node, tmp_path, monkeypatch):
    early = tmp_path / "early"
    early.write_text(
        f"#!{sys.executable}\n"
        "import os, socket, sys\n"
        "socket.socket(socket.AF_UNIX).bind(sys.argv[2].removeprefix('--control='))\n"
        f"os.execv({tandem._system._binary()!r}, sys.argv)\n"
    )
    early.chmod(0o755)
    monkeypatch.setenv("TANDEM_BINARY", str(early))
    assert system(guest={"a": node("")})["a"].counters()["boots"] == 1


def test_one_guest_may_end_before_another(system, node):
    run = system(guest={"a": node("off"), "b": node("")})
    assert run["a"].wait() == "poweroff"
    with pytest.raises(tandem.Ended):
        run["a"].restart()


def test_paths_count_from_the_file_or_else_from_here(system, node, tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    shutil.copy(node("")["kernel"], tmp_path / "sub" / "k")
    guest = {**node("say:hello", expect="hello"), "kernel": "k"}
    (tmp_path / "sub" / "-s.toml").write_text(tomli_w.dumps({"version": 1, "guest": {"a": guest}}))
    monkeypatch.chdir(tmp_path)
    assert system("sub/-s.toml").wait().outcome == "expected"
    assert system(guest={"a": {**guest, "kernel": "sub/k"}}).wait().outcome == "expected"


def test_a_mistake_is_named(system, node):
    with pytest.raises(tandem.Failed, match='did you mean "memory"'):
        system(guest={"a": node("", memroy=1)})
    with pytest.raises(tandem.Error, match="--no-such"):
        system(guest={"a": node("")}, options=["--no-such"])


def test_a_failure_can_be_looked_at(system, node):
    assert system(guest={"a": node("exit:3")}).wait(check=False).exit_status == 7


def test_no_guest_outlives_a_killed_test_run(node, tmp_path):
    os.mkfifo(tmp_path / "fifo")
    script = f"""if True:
        import os, tandem
        run = tandem.System(guest={{"a": {node("")!r}}}, options=["--junit", "fifo"])
        os.kill(os.getpid(), 9)"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path) as killed:
        report = subprocess.run(["cat", tmp_path / "fifo"], capture_output=True, timeout=120)
    assert killed.returncode == -signal.SIGKILL
    assert b"</testsuites>" in report.stdout


def test_a_crash_fails_the_test_and_shows_the_console(pytester, node):
    guest = node("say:la\x1bst crash", expect="never")
    pytester.makepyfile(f"""
        def test_it(system):
            system(guest={{"a": {guest!r}}})
    """)
    result = pytester.runpytest()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*triple fault*", "*output of a*", "last"])


@pytest.mark.parametrize("kind", ["mailbox", "ivshmem"])
def test_rpmsg_names_what_is_wrong(system, node, kind):
    run = system(guest={"a": node("")}, link={"mcu": {**SCRIPTED["mcu"], "kind": kind}})
    with pytest.raises(tandem.Error, match="needs the address"):
        run.rpmsg("mcu", "host", address=None if kind == "ivshmem" else 0)
    with run.rpmsg("mcu") as remote:
        with pytest.raises(tandem.Error, match="1 to 31 bytes"):
            remote.announce("x" * 32, 1)
        with pytest.raises(tandem.Error, match="at most 496"):
            remote.send(1, 2, bytes(5000))
        with pytest.raises(tandem.TimedOut, match="has not started rpmsg"):
            remote.send(1, 2, b"", timeout=0.01)


def test_rpmsg_tests_firmware_without_linux(system):
    kernel = os.path.join(os.environ["TANDEM_SMALL_GUESTS"], "firmware.elf")
    run = system(guest={"a": {"kernel": kernel}}, link=SCRIPTED)
    host = run.rpmsg("mcu", "host")
    for connections in (1, 2):
        host.wait_for_connection(connections)
        echo = host.wait_for_service("rpmsg-raw")
        host.send(0x500, echo, bytes(range(256)))
        assert host.receive(0x500) == (echo, bytes(range(256)))
        run["a"].restart()


def test_a_restore_takes_memory_and_console_back_and_ends_the_peers(system, node):
    run = system(guest={"a": node("say:up await:1 await:1")}, link=SCRIPTED)
    run["a"].wait_for("up\n")
    run.checkpoint()
    for word in (5, 6):
        run.peer("mcu").send(0, word)
        assert run["a"].wait_for(re.compile(r"word (\d)"))[1] == str(word)
        assert run["a"].read_memory(0, 1) == b"\0"
        run["a"].write_memory(0, b"x")
        run.restore()


def test_a_connection_that_gets_no_answer_times_out_and_has_then_ended(tmp_path, monkeypatch):
    monkeypatch.setattr(tandem._control, "_ANSWER_MARGIN", 0.01)
    with socket.socket(socket.AF_UNIX) as silent:
        silent.bind(str(tmp_path / "control"))
        silent.listen()
        connection = tandem._control.Connection(tmp_path / "control", lambda: "")
        with pytest.raises(tandem.TimedOut):
            connection.ask("peek")
        with pytest.raises(tandem.Ended, match="'peek' got no answer"):
            connection.ask("leave")
        connection.hang_up()
