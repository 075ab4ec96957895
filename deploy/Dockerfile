# In the repository's root: docker build -f deploy/Dockerfile -t matinee .
FROM python:3.14-slim-trixie

RUN apt-get update \
    && apt-get install -y --no-install-recommends redis-server \
    && rm -rf /var/lib/apt/lists/*

# For a GPU: --build-arg TORCH_INDEX=https://pypi.org/simple
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --no-cache-dir torch --index-url "$TORCH_INDEX"

COPY . /source
RUN pip install --no-cache-dir "/source[cluster]"

# The directory is created here so that a volume mounted on it belongs to this user.
RUN useradd --create-home matinee && install -d -o matinee /home/matinee/runs
USER matinee
WORKDIR /home/matinee
ENTRYPOINT ["matinee"]
CMD ["--help"]
