//! Files that are not valid.

use std::fs::File;

use gpu_safetensors::{Checkpoint, CoreError, Error, Fault};

use crate::files::{Folder, fault_of, mixed, reference, with_header};

fn fault(bytes: &[u8]) -> Fault {
    fault_of(&Folder::new().write("file", bytes))
}

/// The fault of a file of `data` bytes after a header of 192, so that its data begin at byte 200.
fn fault_with(tensors: &[(&str, usize, [u64; 2])], data: usize) -> String {
    let member = |(name, len, offsets): &(&str, usize, [u64; 2])| {
        format!(r#""{name}":{{"dtype":"U16","shape":[{len}],"data_offsets":{offsets:?}}}"#)
    };
    let header = format!("{{{}}}", Vec::from_iter(tensors.iter().map(member)).join(","));
    fault(&with_header(&format!("{header:192}"), data)).to_string()
}

#[test]
fn a_cut_file_says_so() {
    let whole = reference(&mixed(), &[]);
    assert_eq!(fault(&[]), Fault::CutHeader { needed: 8, file_bytes: 0 });
    assert!(matches!(fault(&whole[..20]), Fault::CutHeader { needed: 21.., file_bytes: 20 }));
    let (end, tensor) = (whole.len() as u64, "mask".to_owned());
    assert_eq!(
        fault(&whole[..whole.len() - 1]),
        Fault::PastEnd { tensor, end, file_bytes: end - 1 }
    );
}

#[test]
fn wrong_offsets_are_named_with_their_tensors() {
    let overlap = fault_with(&[("b", 2, [2, 6]), ("a", 2, [0, 4])], 6);
    assert_eq!(overlap, r#"tensors "a" and "b" overlap at byte 202"#);
    let hole = fault_with(&[("a", 1, [0, 2]), ("b", 1, [5, 7])], 7);
    assert_eq!(hole, "3 bytes from byte 202 on belong to no tensor");
    assert_eq!(fault_with(&[("a", 1, [0, 2])], 3), "1 bytes from byte 202 on belong to no tensor");
    assert_eq!(
        fault_with(&[("a", 1, [2, 0])], 2),
        r#"tensor "a" lies from byte 202 to 200, but its shape and type need 2 bytes"#
    );
    assert!(fault_with(&[("a", 1 << 62, [0, 0])], 0).contains("overflow"));
    let far = fault_with(&[("a", 1, [u64::MAX - 2, u64::MAX])], 2);
    assert!(far.contains("ends at byte 18446744073709551615 of a file of 202"), "{far}");
    assert!(fault_with(&[("a", 1, [0, 2]), ("a", 1, [0, 2])], 2).contains(r#""a" stands twice"#));
}

#[test]
fn a_huge_header_is_refused_unread() {
    assert_eq!(fault(&[0xff; 16]), Fault::TooLarge { bytes: u64::MAX });
    let path = &Folder::new();
    let path = path.write("file", 100_000_001u64.to_le_bytes());
    File::options().write(true).open(&path).unwrap().set_len(200_000_000).unwrap();
    assert_eq!(fault_of(&path), Fault::TooLarge { bytes: 100_000_001 });
    assert_eq!(fault(b"version https://git-lfs.github.com/spec/v1\n"), Fault::LfsPointer);
    let deep = format!(r#"{{"a":{{"x":{}"#, "[".repeat(100_000));
    assert!(matches!(fault(&with_header(&deep, 0)), Fault::Json { .. }));
}

#[test]
fn another_format_is_named() {
    for (start, name) in [
        (b"GGUF\x03\0\0\0", "GGUF"),
        (b"PK\x03\x04\0\0\x08\x08", "zip"),
        (b"\x80\x02\x8a\x0al\xfc\x9cF", "pickle"),
    ] {
        assert!(matches!(fault(start), Fault::OtherFormat { format } if format.contains(name)));
    }
    // A header of 640 bytes begins as a pickle does.
    assert_eq!(fault(&640u64.to_le_bytes()), Fault::CutHeader { needed: 648, file_bytes: 8 });
}

#[test]
fn names_in_messages_stay_short_text() {
    let named = r#"{"\u001b[2J\n\u202e":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}"#;
    let long = named.replace(r"\n", &"x".repeat(9000));
    for header in [named, &long, r#"{"a":{"dtype":"\u001b[2J\n\u202e"}}"#] {
        let message = fault(&with_header(header, 0)).to_string();
        assert!(message.contains(r"\u{1b}[2J") && message.len() < 700, "{message}");
        assert!(message.chars().all(|letter| (' '..='~').contains(&letter)), "{message}");
    }
}

#[test]
fn an_error_names_its_file_and_survives_conversion() {
    let error = Checkpoint::open("no\nsuch").unwrap_err();
    assert!(error.to_string().starts_with(r#""no\nsuch": No such file"#), "{error}");
    assert!(matches!(Error::from(CoreError::from(error)), Error::Io { .. }));
}

#[test]
#[cfg(target_os = "linux")]
fn a_pipe_is_refused_without_blocking() {
    use rustix::fs::{CWD, FileType, Mode, mknodat};

    let folder = Folder::new();
    mknodat(CWD, folder.join("pipe"), FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
    let opened = Checkpoint::open(folder.join("pipe")).unwrap_err();
    let saved = gpu_safetensors::Saver::new().save_from_host(folder.join("pipe")).unwrap_err();
    assert!([opened, saved].iter().all(|error| error.to_string().ends_with("not a regular file")));
}
