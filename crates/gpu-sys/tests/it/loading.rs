//! Each way for a driver to be unusable is an error of its own.

use std::fs;

use gpu_sys::{Driver, LoadError, Status, Version};

use crate::Fake;

fn refusal(macros: &[&str]) -> LoadError {
    let fake = Fake::new(macros);
    let error = crate::load(&[&fake]).unwrap_err();
    assert!(error.to_string().contains(fake.path.to_str().unwrap()), "{error}");
    error
}

#[test]
fn a_missing_library_lists_the_paths_and_the_remedy() {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["a.so", "b.so"].map(|name| folder.path().join(name));
    let error = crate::load(&paths).unwrap_err();
    assert!(matches!(error, LoadError::NotFound { .. }), "{error:?}");
    assert!(error.tried().iter().map(|attempt| &attempt.path).eq(&paths));
    let text = error.to_string();
    assert!(text.contains("b.so: no such file") && text.contains("GPURT_CUDA_LIBRARY"), "{text}");
}

#[test]
fn a_file_that_is_no_library_gives_the_loaders_reason() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "not a library\n".repeat(100)).unwrap();
    let error = crate::load(&[&file]).unwrap_err();
    assert!(matches!(error, LoadError::NotFound { .. }), "{error:?}");
    assert!(error.tried()[0].outcome.contains(file.path().to_str().unwrap()), "{error}");
}

#[test]
fn a_stub_is_known_by_either_of_its_first_calls() {
    for call in ["VERSION_STATUS=34", "INIT_STATUS=34"] {
        assert!(matches!(refusal(&[call]), LoadError::Stub { .. }), "{call}");
    }
}

#[test]
fn an_old_driver_names_both_versions_even_if_it_lacks_symbols() {
    let error = refusal(&["VERSION=11080", "cuDeviceGet=absent"]);
    let LoadError::TooOld { found, needed, .. } = error else { panic!("{error:?}") };
    assert_eq!((found, needed), (Version::new(11, 8), Version::new(12, 0)));
}

#[test]
fn no_device_is_one_error_however_the_driver_says_it() {
    for way in ["INIT_STATUS=100", "DEVICES=0"] {
        assert!(matches!(refusal(&[way]), LoadError::NoDevice { .. }), "{way}");
    }
}

#[test]
fn a_missing_symbol_is_named() {
    for name in ["cuDriverGetVersion", "cuInit", "cuCtxPopCurrent_v2"] {
        let error = refusal(&[&format!("{name}=absent")]);
        let LoadError::MissingSymbol { symbol, .. } = error else { panic!("{error:?}") };
        assert_eq!(symbol, name);
    }
}

#[test]
fn an_unknown_status_at_the_start_keeps_its_number() {
    let refusal = refusal(&["INIT_STATUS=12345"]);
    assert!(refusal.cause().ends_with("cuInit failed: CUDA error code 12345"), "{refusal}");
    assert!(matches!(refusal, LoadError::Init { error, .. } if error.status == Status(12345)));
}

#[test]
fn a_stub_hides_neither_a_good_driver_nor_a_real_drivers_fault() {
    let (stub, good) = (Fake::new(&["VERSION_STATUS=34"]), Fake::new(&["VERSION=13010"]));
    let cuda = crate::load(&[&stub, &good]).unwrap();
    assert_eq!(cuda.library().path(), good.path);
    assert_eq!((cuda.version(), cuda.device_count()), (Version::new(13, 1), 2));

    let empty = Fake::new(&["DEVICES=0"]);
    for order in [[&stub, &empty], [&empty, &stub]] {
        let error = crate::load(&order).unwrap_err();
        assert!(matches!(error, LoadError::NoDevice { .. }), "{error:?}");
        assert_eq!(error.tried().len(), 2);
    }
}
