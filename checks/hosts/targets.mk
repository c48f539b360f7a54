.PHONY: hosts-check namespace-tools

# $(call debian,PROGRAM,PACKAGE) installs a package whose program is missing.
debian = PATH="$$PATH:/usr/sbin:/sbin"; command -v $(1) > /dev/null || \
	{ apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends $(2); }

namespace-tools:
	@$(call debian,ip,iproute2)
	@$(call debian,openssl,openssl)

hosts-check: .venv/installed namespace-tools
	$(BIN)/python -m checks.hosts.check
