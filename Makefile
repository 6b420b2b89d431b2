# Each target first installs what it needs and the machine lacks.
.PHONY: demo test test-model test-proxies test-upgrade lint bench soak fuzz optimized package
PYTHON := target/tools/python/bin
NODE := tests/clients/node_modules/.bin
OPTIMIZED := $(CURDIR)/target/optimized/tidegate
export PATH := $(CURDIR)/target/tools/bin:$(PATH):/usr/sbin

demo:
	@scripts/setup build
	cargo run --locked -- demo

# The scenarios run twice: with the fast path, and with every request forwarded by Pingora.
test:
	@scripts/setup test
	cargo test --locked
	TEST_EXPRESS=off cargo test --locked --test scenarios -- --skip properties::

# This needs Ollama and a model of 270 MB.
test-model:
	@scripts/setup test
	@scripts/setup model
	cargo test --locked --test scenarios -- --ignored real_model::

# This needs Traefik and Caddy.
test-proxies:
	@scripts/setup test
	@scripts/setup proxies
	cargo test --locked --test scenarios -- --ignored deciding:: replay_servers::

# This builds the last release too, so it needs the repository's history.
test-upgrade:
	@scripts/setup released
	cargo test --locked --test scenarios -- --ignored upgrade::

lint:
	@scripts/setup test
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo fmt --check --manifest-path .fuzz/Cargo.toml
	cargo clippy --manifest-path .fuzz/Cargo.toml --target-dir target --all-targets -- -D warnings
	shellcheck .ci/run scripts/* packaging/debian/*
	luacheck --quiet src benches
	$(PYTHON)/ruff check --no-cache tests/clients/*.py conf/examples/*.py
	$(PYTHON)/ruff format --no-cache --check tests/clients/*.py conf/examples/*.py
	$(PYTHON)/mypy --strict --cache-dir target/mypy conf/examples/*.py
	rubocop --cache false --format quiet --config tests/clients/rubocop.yml tests/clients/*.rb
	$(NODE)/eslint --config tests/clients/eslint.config.mjs src/admin tests/clients/*.mjs
	$(NODE)/tsc --noEmit --strict --allowJs --checkJs --target es2024 --module es2022 --moduleResolution bundler --lib es2024,dom,dom.iterable --typeRoots src/admin src/admin/page/main.js

# ONLY picks the cases whose names contain it, as in: make bench ONLY=refused
bench:
	@scripts/setup bench
	cargo bench --locked --bench counters --bench gate --bench proxies --bench scale -- $(ONLY)

soak:
	@scripts/setup test
	cargo bench --locked --bench soak

FUZZ_SECONDS := 60
fuzz:
	@scripts/setup fuzz
	mkdir -p .fuzz/corpus/parsers
	RUSTC_BOOTSTRAP=1 cargo fuzz run --fuzz-dir .fuzz --sanitizer none parsers .fuzz/corpus/parsers .fuzz/seeds -- -max_total_time=$(FUZZ_SECONDS) -max_len=2048 -dict=.fuzz/words.dict

optimized: $(OPTIMIZED)

$(OPTIMIZED): $(shell find src conf) Cargo.toml Cargo.lock .cargo/config.toml benches/training.rs scripts/optimize
	@scripts/setup optimized
	scripts/optimize

package: optimized
	@scripts/setup package
	mkdir -p target/assets/man
	install --strip $(OPTIMIZED) target/assets/tidegate
	$(OPTIMIZED) man target/assets/man
	$(OPTIMIZED) schema >target/assets/schema.json
	for shell in bash zsh fish; do $(OPTIMIZED) completions $$shell >target/assets/$$shell; done
	cargo deb --no-build
