import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rectified as rf


def test_a_killed_run_ends_with_the_same_bits():
    script = Path(__file__).parents[1] / "experiments" / "killing.py"
    command = [sys.executable, script, "--kills", "3", "--steps", "300"]
    report = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert report.returncode == 0, report.stderr
    assert report.stdout.count("exit -9") == 3


def test_sigterm_saves_first(tmp_path):
    train = [sys.executable, "-m", "rectified", "train", "demo", "--steps", "10000000"]
    metrics = tmp_path / "metrics.jsonl"
    with subprocess.Popen([*train, "--out", tmp_path]) as process:
        while process.poll() is None and not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.05)
        process.terminate()
    assert process.returncode == -signal.SIGTERM
    assert (tmp_path / "progress" / "0" / str(100 * metrics.read_text().count("\n"))).is_dir()


def test_a_second_signal_stops_at_once(tmp_path, ctrl_c):
    survived = []

    def interrupt(record):
        for number in (1, 2):
            ctrl_c()
            survived.append(number)

    with pytest.raises(KeyboardInterrupt):
        rf.reflow(rf.Normal(2), rf.Moons(), steps=10, rounds=0, out=tmp_path, callback=interrupt)
    assert survived == [1]
