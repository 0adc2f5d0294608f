//! Seeded damage to everything that is parsed.

use super::greeting::LENGTH;
use super::*;
use crate::{Error, Layout};

fn manifest() -> Manifest {
    let mut layout = Layout::new();
    layout.add::<f32>("weight", &[3, 5]).unwrap().add_blocks::<u16>("kv", 4, &[8]).unwrap();
    layout.add_bytes("é\n", "F4", &[], 0).unwrap();
    Manifest { gpu: Uuid(*b"0123456789abcdef"), page_bytes: 4096, layout }
}

/// Gives `parse` damaged copies of `bytes`. It must refuse many, and take some.
fn damage(bytes: &[u8], mut parse: impl FnMut(&[u8]) -> crate::Result<()>) {
    let (mut random, mut refused, rounds) =
        (fastrand::Rng::with_seed(bytes.len() as u64), 0, 10_000);
    for _ in 0..rounds {
        let mut bytes = bytes.to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            match random.u8(..6) {
                0 => bytes.truncate(at + 1),
                1 => bytes.insert(at, random.u8(..)),
                2 => bytes[at..].iter_mut().take(8).for_each(|byte| *byte = 0xff),
                3 => bytes[at] = 0,
                _ => bytes[at] = random.u8(..),
            }
        }
        if let Err(error) = parse(&bytes) {
            assert!(
                matches!(error, Error::Malformed { .. } | Error::WrongVersion { .. }),
                "{error}"
            );
            assert!(!error.to_string().contains(char::is_control), "{error}");
            refused += 1;
        }
    }
    assert!((rounds / 10..rounds).contains(&refused), "{refused}");
}

#[test]
fn a_manifest_never_puts_a_tensor_outside_its_page_or_over_another() {
    let bytes = manifest().encode();
    assert_eq!(Manifest::decode(&bytes).unwrap(), manifest());
    damage(&bytes, |bytes| {
        let (manifest, mut end) = (Manifest::decode(bytes)?, 0);
        for entry in manifest.layout.entries() {
            assert!(entry.offset >= end && entry.bytes().is_multiple_of(entry.blocks()));
            end = entry.offset + entry.bytes();
        }
        assert!(end <= manifest.page_bytes && manifest.encode() == bytes);
        Ok(())
    });
}

#[test]
fn a_greeting_is_taken_whole_or_not_at_all() {
    let greeting = Greeting::of_this_process(Request::Status as u32);
    assert_eq!(Greeting::decode(&greeting.encode()).unwrap(), greeting);
    damage(&greeting.encode(), |bytes| {
        let greeting = Greeting::decode(bytes)?;
        assert!(bytes.len() == LENGTH && greeting.encode() == bytes);
        assert!(!greeting.sender(0).to_string().contains(char::is_control));
        Request::from_code(greeting.code).map(drop)
    });
}

#[test]
fn a_list_of_holders_is_taken_whole_or_not_at_all() {
    let holders = [7, 8].map(|user| Greeting::of_this_process(0).sender(user));
    assert_eq!(decode_holders(&encode_holders(&holders)).unwrap(), holders);
    damage(&encode_holders(&holders), |bytes| {
        assert_eq!(encode_holders(&decode_holders(bytes)?), bytes);
        Ok(())
    });
}

#[test]
fn only_a_sealed_file_of_bounded_size_is_read() {
    assert_eq!(memfd::read(memfd::holding(b"abc").unwrap()).unwrap(), b"abc");
    let (pipe, plain) = (std::io::pipe().unwrap(), tempfile::tempfile().unwrap());
    for file in [pipe.0.into(), plain.into(), memfd::zeros(1 << 40).unwrap()] {
        assert!(matches!(memfd::read(file), Err(Error::Malformed { .. })));
    }
}

#[test]
fn a_uuid_prints_as_the_driver_tools_print_it() {
    assert_eq!(manifest().gpu.to_string(), "GPU-30313233-3435-3637-3839-616263646566");
}
