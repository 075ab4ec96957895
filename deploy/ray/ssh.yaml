# A cluster of your own machines. Fill in the four values marked FILL IN, then, in the repository's root:
#     ray up deploy/ray/ssh.yaml
# docs/cluster.md has the rest.
cluster_name: matinee

provider:
  type: local
  head_ip: HEAD_ADDRESS # FILL IN: private IPv4 addresses, which you and the head can reach
  worker_ips: [WORKER_ADDRESS] # FILL IN: a machine that is switched off joins when it comes up

auth:
  ssh_user: SSH_USER # FILL IN
  ssh_private_key: ~/.ssh/matinee # FILL IN: it is copied to the head, so use a key made for this cluster

# `ray up` copies ~/.ray/auth_token to every node, and Ray refuses requests without it.
auth_mode: token

# Only the sources, by name: `ray up` reads every byte under a mounted directory, excluded or not.
file_mounts:
  ~/matinee/install.sh: deploy/ray/install.sh
  ~/matinee/make-venv.sh: deploy/make-venv.sh
  ~/matinee/.python-version: .python-version
  ~/matinee/source/pyproject.toml: pyproject.toml
  ~/matinee/source/README.md: README.md
  ~/matinee/source/LICENSE: LICENSE
  ~/matinee/source/matinee: matinee
  ~/matinee/source/actors: actors
  ~/matinee/source/learner: learner
  ~/matinee/source/replay: replay
rsync_exclude: ["__pycache__"]

initialization_commands:
  # Ray's traffic is not encrypted. Delete this check only if a firewall protects the machines' public addresses.
  - >-
    python3 -c 'import ipaddress, os, sys; address = os.environ["SSH_CONNECTION"].split()[2];
    ipaddress.ip_address(address).is_global and sys.exit(address + " is public: give the machines private addresses")'
setup_commands:
  - bash ~/matinee/install.sh
head_setup_commands: []
worker_setup_commands: []

# A node takes the address at which SSH reached it, and the head leaves port 6379 to any Redis of the machine's own.
# Ray's newer autoscaler cannot manage a fixed list of machines.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)"; RAY_enable_autoscaler_v2=0
    ray start --head --port=6380 --node-ip-address="$(cut -d' ' -f3 <<< "$SSH_CONNECTION")"
    --dashboard-host=127.0.0.1 --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --address="$RAY_HEAD_IP:6380" --node-ip-address="$(cut -d' ' -f3 <<< "$SSH_CONNECTION")"
