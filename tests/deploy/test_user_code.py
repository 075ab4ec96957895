"""What a cluster's other nodes are sent."""

import json
import subprocess
import sys


def test_imported_packages_and_modules_with_their_neighbours_are_sent_and_nothing_else(tmp_path):
    files = ["maze.py", "imported_late.py", "world/__init__.py", "loose/part.py", "unused/__init__.py", "key.pem"]
    for name in [*files, "random.py"]:  # The last would shadow the standard library's on a worker.
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    program = f"""
import json, sys, numpy
from matinee.run.user_code import find_user_code
sys.path.append({str(tmp_path)!r})
import maze, world, loose.part
print(json.dumps(find_user_code()))
"""
    sent = json.loads(subprocess.check_output([sys.executable, "-I", "-c", program]))
    assert sent == [str(tmp_path / name) for name in ("imported_late.py", "loose", "maze.py", "world")]
