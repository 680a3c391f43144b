//! The committed header is the one that the source gives. `UPDATE_HEADER=1` rewrites it.

#[test]
fn the_header_has_not_drifted() {
    let root = std::path::Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings =
        cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs")).generate();
    let mut generated = Vec::new();
    bindings.unwrap().write(&mut generated);
    let generated = String::from_utf8(generated).unwrap().replace("const char* ", "const char *");

    let path = root.join("include/sandboxer.h");
    if std::env::var_os("UPDATE_HEADER").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    assert!(
        std::fs::read_to_string(path).unwrap() == generated,
        "run `UPDATE_HEADER=1 cargo test -p sandboxer-c`"
    );
}
