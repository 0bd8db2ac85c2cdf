# Every target fetches the tools that it needs into ~/.cache/vramshare, and uses sudo where it needs root.

TOOLS := e2e/with-tools
CDI_CHECK := --manifest-path e2e/cdi-check/Cargo.toml --target-dir $(or $(CARGO_TARGET_DIR),target)
SCRIPTS = $(shell git grep -lE '^#!/(usr/)?bin/(env )?(ba)?sh') e2e/env.sh
# Most of an end-to-end test is waiting, so more run at once than there are cores.
THREADS ?= 4
AS_ROOT := --config 'target."cfg(unix)".runner = ["$(CURDIR)/$(TOOLS)", "--root"]'

.PHONY: demo test lint build generate bench gpu-check gpu-check-pack dist dist-check

demo:
	e2e/demo

# TEST=name runs only the tests whose names contain it.
test: lint build
	e2e/build released
	e2e/tools monitoring real-r535 real-r550 real-r595
	$(TOOLS) cargo build $(CDI_CHECK)
	trap 'e2e/cluster down --all' EXIT; \
	VRAMSHARE_BUILT=1 $(TOOLS) cargo test --workspace --no-fail-fast $(AS_ROOT) -- --test-threads $(THREADS) $(TEST)

lint:
	e2e/tools lint python old-glibc
	cargo fmt --all --check
	cargo fmt --manifest-path e2e/cdi-check/Cargo.toml --check
	$(TOOLS) cargo clippy --workspace --all-targets -- -D warnings
	$(TOOLS) cargo clippy $(CDI_CHECK) -- -D warnings
	$(TOOLS) shellcheck -x $(SCRIPTS)
	$(TOOLS) ruff check
	$(TOOLS) ruff format --check
	$(TOOLS) mypy --strict $(shell git ls-files '*.py')
	$(TOOLS) python3 e2e/imports.py
	$(TOOLS) e2e/licences

build:
	e2e/build

generate:
	GENERATE=1 $(TOOLS) cargo test --workspace --test generated

# BENCH='--peer-socket ...' passes options; see docs/performance.md.
bench:
	VRAMSHARE_BUILD=release e2e/build
	trap 'e2e/cluster down --all' EXIT; \
	VRAMSHARE_BUILD=release VRAMSHARE_BUILT=1 $(TOOLS) --root bench $(BENCH)
	$(TOOLS) cargo bench -p gpu-alloc --bench interposer $(AS_ROOT)

# Without Rust, as on a bare GPU machine, it runs the pack that was carried there.
gpu-check: $(if $(shell command -v cargo),gpu-check-pack)
	dist/gpu-check/run

gpu-check-pack:
	e2e/gpu-check/pack

dist:
	e2e/tools kubernetes
	$(TOOLS) deploy/dist

dist-check:
	e2e/dist-check
