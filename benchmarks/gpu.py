"""The GPU tests and benchmarks, in under 8 minutes: python benchmarks/gpu.py [--parts tests learner ...]

Each part is a process of its own, so one that fails or times out does not stop the rest. Each result is appended to
OUT/results.jsonl as it comes, and all output to OUT/log.txt.
"""

import json
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tyro

BENCHMARKS = Path(__file__).parent
PARTS = {
    "tests": (110, "-m pytest -m gpu -q -n 6 --tb=short"),
    "learner": (130, f"{BENCHMARKS}/gpu_parts.py learner"),
    "ingest": (45, f"{BENCHMARKS}/gpu_parts.py ingest"),
    "acting": (50, f"{BENCHMARKS}/gpu_parts.py acting"),
    "nature": (70, f"{BENCHMARKS}/gpu_parts.py throughput --preset nature"),
    "sb3": (50, f"{BENCHMARKS}/gpu_parts.py sb3"),
    "apex": (70, f"{BENCHMARKS}/gpu_parts.py throughput --preset apex"),
    "btr": (130, f"{BENCHMARKS}/gpu_parts.py throughput --preset btr"),
    "pong": (100, f"{BENCHMARKS}/gpu_parts.py pong"),
}
"""Each part's timeout in seconds, and its arguments to Python."""
RESULT_PREFIX = "RESULT "


def kill_tree(process: psutil.Process) -> None:
    with suppress(psutil.NoSuchProcess):
        for descendant in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                # A run's cleanup processes exit by themselves once they have removed its scratch directories.
                if "matinee-cleanup" not in descendant.cmdline():
                    descendant.kill()


def run_part(name: str, arguments: list[str], timeout_seconds: float, out: Path) -> bool:
    def write_result(result: dict[str, object]) -> None:
        line = json.dumps({"part": name} | result)
        print(line, flush=True)
        with (out / "results.jsonl").open("a") as results:
            results.write(line + "\n")

    if timeout_seconds <= 0:
        write_result({"status": "timed out", "seconds": 0})
        return False
    start, timed_out = time.monotonic(), False
    with (out / "log.txt").open("a") as writer, (out / "log.txt").open(errors="replace") as reader:
        print(f"--- {name}", file=writer, flush=True)
        reader.seek(0, 2)
        process = psutil.Popen([sys.executable, "-u", *arguments], stdout=writer, stderr=subprocess.STDOUT)
        while True:
            has_exited = process.poll() is not None
            for line in reader.readlines():
                if line.startswith(RESULT_PREFIX):
                    write_result(json.loads(line.removeprefix(RESULT_PREFIX)))
            if has_exited:
                break
            if timed_out := time.monotonic() - start > timeout_seconds:
                kill_tree(process)
                process.wait()
            time.sleep(0.2)
    status = "timed out" if timed_out else "failed" if process.returncode else "ok"
    write_result({"status": status, "seconds": round(time.monotonic() - start, 1)})
    return status == "ok"


def main(parts: tuple[str, ...] = tuple(PARTS), out: Path = Path("runs/bench-gpu"), minutes: float = 7.9) -> None:
    """Exits with status 1 if any part failed.

    Args:
        parts: Each may have flags of its own, such as "pong --seeds 0 1 2".
        minutes: Parts that would end after this long are killed.
    """
    out.mkdir(parents=True, exist_ok=True)
    deadline, succeeded = time.monotonic() + 60 * minutes, []
    for name, *flags in map(shlex.split, parts):
        timeout_seconds, arguments = PARTS[name]
        remaining_seconds = deadline - time.monotonic()
        timeout_seconds = remaining_seconds if flags else min(timeout_seconds, remaining_seconds)
        succeeded.append(run_part(name, [*shlex.split(arguments), *flags], timeout_seconds, out))
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    tyro.cli(main)
