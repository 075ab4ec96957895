# A cluster on AWS: an on-demand GPU head for the learner and Redis, and spot CPU nodes that autoscale with the
# demand for actors. Check the region, then, in the repository's root:
#     ray up deploy/ray/aws.yaml
# This file passes Ray's schema but has never been launched. docs/cluster.md has the rest.
cluster_name: matinee
max_workers: 8
idle_timeout_minutes: 5

# With no security group named, Ray makes one that admits SSH from anywhere and all else only from the cluster.
provider:
  type: aws
  region: us-west-2 # FILL IN
  cache_stopped_nodes: false # `ray down` terminates the nodes; stopped ones are still billed for their disks

auth:
  ssh_user: ubuntu

# `ray up` copies ~/.ray/auth_token to every node, and Ray refuses requests without it.
auth_mode: token

head_node_type: learner
available_node_types:
  learner:
    resources: {}
    node_config:
      InstanceType: g5.2xlarge
      # EC2 resolves this name in any region: Ubuntu 24.04 with NVIDIA's driver.
      ImageId: &image resolve:ssm:/aws/service/deeplearning/ami/x86_64/base-oss-nvidia-driver-gpu-ubuntu-24.04/latest/ami-id
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: { VolumeSize: 120, VolumeType: gp3, Encrypted: true, DeleteOnTermination: true }
      MetadataOptions: &metadata { HttpTokens: required }
  actors:
    min_workers: 0
    max_workers: 8
    resources: {}
    node_config:
      InstanceType: c6i.2xlarge
      InstanceMarketOptions: { MarketType: spot }
      ImageId: *image
      BlockDeviceMappings: *disk
      MetadataOptions: *metadata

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

# Every list is given, because Ray's defaults for AWS install a nightly Ray and expose its dashboard.
initialization_commands: []
setup_commands:
  - bash ~/matinee/install.sh boto3
head_setup_commands:
  # Workers get the head's own image: their Python must match, and the head's IAM role may not resolve image names.
  - &pin_image >-
    image=$(cloud-init query ds.meta_data.ami_id) &&
    sed -i -E "s|resolve:ssm:/[a-z0-9_./-]+|$image|g" ~/ray_bootstrap_config.yaml
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - *pin_image
  - >-
    ulimit -n "$(ulimit -Hn)";
    ray start --head --port=6380 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address="$RAY_HEAD_IP:6380"
