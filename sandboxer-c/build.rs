//! Linker settings for the shared library.

fn main() {
    // The Makefile installs the library under this name too.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libsandboxer.so.0");
    // Its threads live as long as the process, so `dlclose` must not take their code away.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
}
