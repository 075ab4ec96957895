import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from benchmarks import atari5

BENCHMARKS = Path(__file__).parent.parent / "benchmarks"


def test_atari5_matches_the_published_aggregates():
    scores = [atari5.PUBLISHED[name][200] for name in ("Dopamine DQN", "Dopamine Rainbow", "BTR")]
    # These are rounded, and so are DoubleDunk's random and human scores, which lie only 2.2 apart.
    assert atari5.compute_atari5(np.transpose(scores)) == pytest.approx([62, 118, 481], rel=0.01)


def test_the_gpu_benchmark_continues_after_parts_that_fail_or_time_out(tmp_path):
    parts = ["learner --no-such-flag", "pong --minutes 5", "sb3"]
    command = [sys.executable, BENCHMARKS / "gpu.py", "--out", tmp_path, "--minutes", "0.1", "--parts", *parts]
    assert subprocess.run(command, capture_output=True).returncode == 1
    results = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [result["part"] for result in results] == ["learner", "pong", "sb3"]
    assert results[0]["status"] != "ok" and [result["status"] for result in results[1:]] == ["timed out"] * 2
