PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin

.PHONY: demo test lint install

demo: install
	$(BIN)/otptorch demo

test: install
	$(BIN)/python -m compileall -q otptorch
	$(BIN)/pytest -n 2 --dist loadfile --quick

.PHONY: test-long
test-long: install
	$(BIN)/pytest -n 2 --dist loadfile -m "long and not thorough"

# Further cases with real processes, for which CI has no time. Run them before a change to the protocol lands.
.PHONY: test-thorough
test-thorough: install
	$(BIN)/pytest -n 2 --dist loadfile -m thorough

# Against a real Slurm in private namespaces. It needs root, and .ci/clusters.sh installs the rest.
.PHONY: test-slurm
test-slurm: install
	OTPTORCH_TEST_CLUSTERS=1 $(BIN)/pytest -m "slurm and not thorough"

# The same against a real Kubernetes, which also needs cgroup v1.
.PHONY: test-kubernetes
test-kubernetes: install
	OTPTORCH_TEST_CLUSTERS=1 $(BIN)/pytest -m "kubernetes and not thorough"

# Against a real SkyPilot on that Slurm. It also needs Debian's openssh-server and rsync, and micromamba.
.PHONY: test-skypilot
test-skypilot: install
	PYTHON=$(PYTHON) tests/testbed/sky-prepare.sh
	OTPTORCH_TEST_CLUSTERS=1 $(BIN)/pytest -m skypilot

# The RDMA tests, on the kernel's Soft-RoCE driver in an emulated guest. .ci/rdma.sh installs what they need.
.PHONY: test-rdma
test-rdma: install
	$(BIN)/python -m compileall -q otptorch
	tests/rdma/guest.sh build/rdma-guest env OTPTORCH_TEST_RDMA=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
		$(BIN)/python -m pytest -p pytest_trio.plugin -p pytest_timeout -p no:cacheprovider --color=no \
		--confcutdir=tests/rdma tests/rdma/test_verbs.py tests/rdma/test_path.py tests/rdma/test_buffer.py

# An acceptance test to carry to a GPU host with no network, in build/gpu-kit; see docs/reference/native.md.
.PHONY: gpu-kit
gpu-kit:
	$(PYTHON) -m gpu_kit.build $(KIT)

# otptorch beside its peers. `make bench BENCH="actors kill-5s"` runs some rows; see benchmarks/README.md.
.PHONY: bench
bench: install build/peers/installed
	$(BIN)/python -m compileall -q otptorch
	$(BIN)/python -m benchmarks $(BENCH)

# Training with faults beside training without; see docs/reference/performance.md.
.PHONY: convergence
convergence: install
	$(BIN)/python -m benchmarks.convergence

# 1,000 faults, some at the worst moments. `make soak SOAK="--seed 7 --faults 100"` repeats one job.
.PHONY: soak
soak: install
	$(BIN)/python -m compileall -q otptorch
	$(BIN)/python -m tests.soak $(SOAK)

# A million seeded schedules of the protocol. `make simulate SIMULATE="--first 7 --schedules 1"` repeats one.
SIMULATE ?= --schedules 1000000
.PHONY: simulate
simulate: install
	$(BIN)/python -m tests.simulation $(SIMULATE)

# The first release's examples and a run that it stored, on this commit as a wheel and from a git URL.
.PHONY: test-upgrade
test-upgrade:
	PYTHON=$(PYTHON) TORCH="$(TORCH)" tests/upgrade.sh

# Heals, a resume, launch and actors on the oldest and the newest versions. It downloads about 6 GB.
OLDEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
VERSION_TESTS := \
	tests/training/test_healing.py::test_survivors_train_on_and_the_joiner_equals_them \
	tests/training/test_checkpoints.py::test_after_every_replica_or_the_controller_dies_training_resumes_from_the_newest_whole_checkpoint \
	tests/training/test_checkpoints.py::test_a_checkpoint_of_format_1_opens_whole \
	tests/training/test_compat.py \
	tests/cli/test_launch.py \
	tests/cli/test_launch_replicas.py::test_the_ddp_wrappers_survivors_live_through_a_death_a_hang_and_a_new_lighthouse \
	tests/actors/test_tensors.py \
	tests/actors/test_sharded.py
TITAN_TESTS := tests/cli/test_demo.py tests/training/test_titan.py tests/training/test_titan_releases.py

.PHONY: test-versions test-oldest test-newest
test-versions: test-oldest test-newest

test-oldest: build/versions/oldest/installed
	build/versions/oldest/bin/pytest --tb=short $(VERSION_TESTS)

test-newest: build/versions/newest/installed
	build/versions/newest/bin/pytest --tb=short $(VERSION_TESTS) $(TITAN_TESTS)

build/versions/oldest/installed: pyproject.toml setup.py $(wildcard cyext/*)
	test -d $(@D) || $(OLDEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "torch==2.11.*" --editable ".[dev]"
	touch $@

build/versions/newest/installed: pyproject.toml setup.py $(wildcard cyext/*)
	test -d $(@D) || $(NEWEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet "torch==2.16.*" --editable ".[titan04,dev]"
	touch $@

build/peers/installed: benchmarks/peers.txt
	$(PYTHON) -m venv build/peers
	build/peers/bin/pip install --quiet --requirement benchmarks/peers.txt
	touch $@

# The manual, in build/site. Any warning fails the build. Signatures are laid out by the ruff on PATH.
MKDOCS := PATH="$(abspath $(BIN)):$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs
.PHONY: docs serve-docs
docs: install
	$(MKDOCS) build

# A browser allows the site's search only over HTTP.
serve-docs: install
	$(MKDOCS) serve --dev-addr 127.0.0.1:8000

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml setup.py $(wildcard cyext/*)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" --editable ".[titan,transformers,lightning,accelerate,kubernetes,dev]"
	touch $@
