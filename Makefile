# Every target does its own set-up, into .venv and build/. Options go in ARGS:
#
#   make demo ARGS="--model openai-community/gpt2 --text notes.txt"
#   make bench ARGS="lost restore --rounds 10"

PYTHON ?= python3
JOBS ?= $(shell nproc)

BIN := .venv/bin
STAMPS := .venv/stamps
PADDLE := build/paddle
export PATH := $(CURDIR)/$(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
export CTEST_PARALLEL_LEVEL := $(JOBS)
# Ninja cannot join the job server of make 4.3, and would say so on every run.
unexport MAKEFLAGS
# Nothing is compiled to bytecode until it is imported, and then it should be kept.
unexport PYTHONDONTWRITEBYTECODE

PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# The sanitizers of GCC before 14 crash under the address randomisation of recent kernels.
FIXED_ADDRESSES := $(shell setarch -R true 2>/dev/null && echo setarch -R)

NATIVE_DIRS := $(wildcard include src backends python/bindings)
NATIVE_SOURCES := $(shell find $(NATIVE_DIRS) cmake) CMakeLists.txt $(wildcard python/CMakeLists.txt)
CXX_FILES := $(shell find $(NATIVE_DIRS) tests examples benchmarks -regex '.*\.\(h\|c\|cpp\|cu\|cuh\|hip\)')

.PHONY: help demo test bench lint sanitize format prepare package paddle-package paddle-demo
.PHONY: bench-rehearsal soak packages build-dev build-asan build-tsan

help:
	@echo "make demo      fine-tune, kill, resume, and compare with an unbroken run"
	@echo "make paddle-demo  the same for PaddlePaddle, on two ranks"
	@echo "make test      the C++ tests, then the Python tests"
	@echo "make bench     every figure, beside its peers (ARGS=--help lists the rows)"
	@echo "make soak      kills, preemptions, power cuts, endurance and fuzzing, at full length"
	@echo "make packages  a wheel, an sdist and a git install, and the tests on the oldest torch"
	@echo "make lint      clang-format, ruff, the direction of imports, mypy and clang-tidy"
	@echo "make sanitize  the C++ tests under ASan with UBSan, and under TSan"
	@echo "make format    rewrite the code as the formatters want it"

demo: package $(STAMPS)/extra-demo
	$(BIN)/python -m examples.demo $(ARGS)

paddle-demo: paddle-package $(PADDLE)/extra-demo
	$(PADDLE)/bin/python -m examples.paddle_gpt2 $(ARGS)

test: build-dev package $(STAMPS)/extra-tests paddle-package $(PADDLE)/extra-tests
	$(BIN)/ctest --preset dev
	$(BIN)/python -m pytest $(ARGS)
	$(if $(ARGS),,$(PADDLE)/bin/python -m pytest tests/paddle)

bench: package $(STAMPS)/extra-bench paddle-package $(PADDLE)/extra-bench
	scripts/bench-peers
	$(BIN)/cmake --preset dev --log-level=WARNING
	$(BIN)/cmake --build --preset dev --target timers
	$(BIN)/python -m benchmarks $(ARGS)

# Runs every wide case once at a tiny size, which checks its results and measures nothing.
bench-rehearsal: build-dev package $(STAMPS)/extra-bench paddle-package $(PADDLE)/extra-bench
	nice $(BIN)/python -m benchmarks wide --tiny --gpu cpu > build/rehearsal.log || \
	  { grep FAILED build/rehearsal.log; exit 1; }

soak: build-dev package $(STAMPS)/extra-tests
	HEADRACE_SOAK=1 build/dev/tests/soak/soak_test --gtest_filter='*Kills*'
	HEADRACE_SOAK=1 build/dev/tests/soak/soak_test --gtest_filter='Endurance.*'
	HEADRACE_SOAK=1 build/dev/tests/faults/faults_test --gtest_filter='*PowerCut*:LocalTier*'
	HEADRACE_SOAK=1 $(BIN)/python -m pytest -s tests/python/test_preempted_job.py
	HEADRACE_SOAK=1 $(BIN)/python -m pytest tests/python/test_history_model.py
	HEADRACE_SOAK=1 $(BIN)/python -m pytest tests/python/ranks/test_local_tiers.py -k kills
	HEADRACE_SOAK=1 $(BIN)/python -m pytest -s tests/python/test_store_campaign.py
	HEADRACE_SOAK=1 $(BIN)/python -m pytest tests/python/test_transformers_libraries.py
	HEADRACE_SOAK=1 $(BIN)/python -m pytest tests/python/test_loops.py tests/python/test_lightning_sharded.py
	HEADRACE_SOAK=1 $(BIN)/python -m pytest tests/python/test_capture_host.py -k many
	HEADRACE_SOAK=1 $(BIN)/python -m pytest tests/python/test_compile_models.py
	scripts/fuzz $(ARGS)

packages: $(STAMPS)/tools
	scripts/package-check $(ARGS)

# mypy reads the types of all that the demo and the benchmarks import.
lint: build-dev package $(STAMPS)/extra-lint $(STAMPS)/extra-demo $(STAMPS)/extra-bench
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/python scripts/check_layers.py
	$(BIN)/lint-imports --no-cache
	nice $(BIN)/mypy
	nice $(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p build/dev '/unity_\w+\.cxx$$|^(?!.*/build/dev/).*\.cpp$$'
	nice $(BIN)/run-clang-tidy.py -quiet -j $(JOBS) -p build/package '/_native.dir/Unity/'

sanitize: build-asan build-tsan
	$(FIXED_ADDRESSES) $(BIN)/ctest --preset asan
	$(FIXED_ADDRESSES) $(BIN)/ctest --preset tsan

format: $(STAMPS)/extra-lint
	@$(BIN)/clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format

# What test and lint need, but for the package. With -j, the downloads go on beside the compiler.
prepare: build-dev $(addprefix $(STAMPS)/extra-,tests lint demo bench) \
  $(addprefix $(PADDLE)/extra-,tests bench)

# Clang builds for the sanitizers in little over half of GCC's time.
build-asan build-tsan: COMPILER = CXX=$$(scripts/find-clang || echo c++)

build-dev build-asan build-tsan: build-%: $(STAMPS)/tools
	$(COMPILER) $(BIN)/cmake --preset $* --log-level=WARNING
	nice $(BIN)/cmake --build --preset $* $(if $(TARGETS),--target $(TARGETS))

package: $(STAMPS)/package

# The install is editable, so only a change to the native code needs another.
$(STAMPS)/package: $(STAMPS)/tools $(NATIVE_SOURCES)
	flock $(STAMPS) $(PIP) --no-build-isolation --no-deps --editable . \
	  --config-settings=build-dir=build/package \
	  --config-settings=cmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON
	@touch $@

# The lock keeps two installers out of one environment.
$(STAMPS)/extra-%: $(STAMPS)/tools
	flock $(STAMPS) scripts/python-packages .venv $*
	@touch $@

# Paddle's environment has no PyTorch, and gets the package as links to what is already built.
paddle-package: package $(PADDLE)/pyvenv.cfg
	site=$$(echo $(PADDLE)/lib/python*/site-packages) && rm -rf $$site/headrace && \
	  cp -rs $(CURDIR)/python/headrace $$site && \
	  ln -sf $$($(BIN)/python -c 'from headrace import _native; print(_native.__file__)') $$site/headrace

$(PADDLE)/extra-%: $(PADDLE)/pyvenv.cfg $(STAMPS)/tools
	flock $(PADDLE) scripts/python-packages $(PADDLE) paddle-$*
	@touch $@

$(PADDLE)/pyvenv.cfg: | $(STAMPS)/tools
	$(BIN)/python -m venv --without-pip $(PADDLE)

$(STAMPS)/tools: pyproject.toml scripts/python-packages
	PYTHON=$(PYTHON) scripts/system-packages
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	@mkdir -p $(STAMPS)
	$(BIN)/python scripts/requirements.py > $@.txt
	$(PIP) --no-compile --requirement $@.txt build 'cmake>=3.25' ninja uv
	@touch $@
