#!/bin/bash
# Runs on every node during `ray up`: installs Redis, and Matinee from ~/matinee/source into ~/matinee/venv.
set -euo pipefail
venv=~/matinee/venv

missing=()
command -v redis-server > /dev/null || missing+=(redis-server)
command -v tmux > /dev/null || missing+=(tmux)
[[ -d $venv ]] || python3 -c 'import ensurepip' 2> /dev/null || missing+=(python3-venv)
if ((${#missing[@]})); then
    # A machine that has just booted may still be running its own upgrades, which hold apt's locks.
    for _ in {1..30}; do sudo apt-get update && break; sleep 10; done
    sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y "${missing[@]}"
    # The package starts a server with no password. Each run starts a protected one of its own.
    if [[ ${missing[0]} == redis-server && -d /run/systemd/system ]]; then sudo systemctl disable --now redis-server; fi
fi

[[ -d $venv ]] || (cd ~/matinee && sh make-venv.sh "$venv")
# PyPI's torch brings gigabytes of CUDA, which would only delay a node without a GPU.
nvidia-smi &> /dev/null || "$venv/bin/python" -m pip install --quiet torch --index-url https://download.pytorch.org/whl/cpu
rm -rf ~/matinee/source/build
"$venv/bin/python" -m pip install --quiet "$HOME/matinee/source[cluster]" "$@"

# `ray exec` and `ray down` find their commands through ~/.bashrc.
cat > ~/matinee/environment <<'END'
export PATH=~/matinee/venv/bin:$PATH
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=disabled
# A node that joins later may get a later patch of Python.
export RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor
# Mark an unresponsive node as dead after about 20 s, not a minute: training stalls if it hosted the learner.
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=4000 RAY_health_check_failure_threshold=4
END
hook='source ~/matinee/environment'
grep -qsxF "$hook" ~/.bashrc || printf '\n%s\n' "$hook" >> ~/.bashrc
