import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_updates_and_inference_run_on_fake_cuda_tensors():
    """In a new process: fake CUDA tensors replace torch's device guard, and can crash one that has run other tests."""
    checks_path = Path(__file__).with_name("fake_cuda_checks.py")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0 and "10 passed" in result.stdout, result.stdout + result.stderr
