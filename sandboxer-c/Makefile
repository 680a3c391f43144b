# make && sudo make install
#
# `install` runs no cargo, so root needs no Rust. It takes PREFIX, LIBDIR and DESTDIR.

PREFIX ?= /usr/local
LIBDIR ?= $(PREFIX)/lib
PROFILE ?= release
CARGO ?= cargo
OBJCOPY ?= objcopy
TARGETS ?= --package sandboxer-c

TARGET := $(or $(CARGO_TARGET_DIR),$(if $(wildcard ../Cargo.toml),../target,target))
OUT := $(TARGET)/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
STAGE := $(OUT)/libsandboxer

.PHONY: all install uninstall

# Cargo's archive exports all of Rust's symbols, which would clash with those of any other Rust
# library in the same program. So it is linked into one object, and all but ours are made local.
all:
	$(CARGO) build $(TARGETS) --profile $(PROFILE)
	mkdir -p '$(STAGE)'
	$(CARGO) pkgid --package sandboxer-c | sed 's/.*[#@]//' >'$(STAGE)/version'
	$(LD) -r --gc-sections --force-group-allocation -o '$(STAGE)/sandboxer.o' '$(OUT)/libsandboxer.a' \
	  $$(sed -n 's/^[a-z].*[ *]\(sandboxer_[a-z_]*\)(.*/--require-defined=\1/p' include/sandboxer.h)
	$(OBJCOPY) --wildcard --keep-global-symbol='sandboxer_*' --strip-debug \
	  --remove-section=.llvmbc --remove-section=.llvmcmd '$(STAGE)/sandboxer.o'
	rm -f '$(STAGE)/libsandboxer.a'
	$(AR) rcs '$(STAGE)/libsandboxer.a' '$(STAGE)/sandboxer.o'

$(STAGE)/libsandboxer.a:
	$(MAKE) all

install: VERSION = $(shell cat '$(STAGE)/version')
install: $(STAGE)/libsandboxer.a
	install -D -m 644 include/sandboxer.h '$(DESTDIR)$(PREFIX)/include/sandboxer.h'
	install -D -m 644 '$(STAGE)/libsandboxer.a' '$(DESTDIR)$(LIBDIR)/libsandboxer.a'
	install -m 755 '$(OUT)/libsandboxer.so' '$(DESTDIR)$(LIBDIR)/libsandboxer.so.$(VERSION)'
	ln -sf libsandboxer.so.$(VERSION) '$(DESTDIR)$(LIBDIR)/libsandboxer.so.0'
	ln -sf libsandboxer.so.0 '$(DESTDIR)$(LIBDIR)/libsandboxer.so'
	install -d '$(DESTDIR)$(LIBDIR)/pkgconfig'
	sed -e 's|@PREFIX@|$(PREFIX)|' -e 's|@LIBDIR@|$(LIBDIR)|' -e 's|@VERSION@|$(VERSION)|' \
	  sandboxer.pc.in >'$(DESTDIR)$(LIBDIR)/pkgconfig/sandboxer.pc'

uninstall:
	rm -f '$(DESTDIR)$(PREFIX)/include/sandboxer.h' '$(DESTDIR)$(LIBDIR)/pkgconfig/sandboxer.pc' \
	  '$(DESTDIR)$(LIBDIR)'/libsandboxer.a '$(DESTDIR)$(LIBDIR)'/libsandboxer.so*
