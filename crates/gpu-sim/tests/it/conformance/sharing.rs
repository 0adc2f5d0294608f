use std::os::fd::AsFd;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use gpu_sys::{Address, MemoryKind, PageOptions, Status};

use crate::rig::{Outcome, Rig, pattern, status};

on_both!(
    a_device_keeps_its_uuid,
    an_imported_page_shows_the_same_bytes,
    a_descriptor_keeps_a_released_page,
    a_read_only_mapping_can_be_read,
    a_stream_waits_for_the_word_that_another_writes,
    the_host_ends_a_wait_by_the_high_half,
    rejects_exporting_an_ordinary_page,
    rejects_importing_an_ordinary_file,
    rejects_mapping_more_than_was_imported,
);

fn a_device_keeps_its_uuid(rig: &Rig) -> Outcome {
    assert_ne!(rig.device_uuid(0)?, [0; 16]);
    assert_eq!(rig.device_uuid(0)?, rig.device_uuid(0)?);
    Ok(())
}

fn an_imported_page_shows_the_same_bytes(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity_with(0, PageOptions::exportable())?);
    let page = rig.page_with(size, PageOptions::exportable());
    let imported = rig.page_import(0, unsafe { rig.page_export(0, page) }?.as_fd())?;
    rig.at_end(move |driver| unsafe { driver.page_release(0, imported) });
    rig.write(rig.window(&[page], size), &pattern(200), stream);
    assert_eq!(rig.read(rig.window(&[imported], size), 200, stream), pattern(200));
    Ok(())
}

fn a_descriptor_keeps_a_released_page(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity(0)?);
    let (address, page) =
        (rig.reserved(size), rig.page_create_with(0, size, PageOptions::exportable())?);
    let descriptor = unsafe {
        rig.map(0, address, size, page)?;
        rig.grant_access(0, address, size)?;
        rig.write(address, &[5; 8], stream);
        let descriptor = rig.page_export(0, page)?;
        rig.unmap(0, address, size)?;
        rig.page_release(0, page)?;
        descriptor
    };
    let imported = rig.page_import(0, descriptor.as_fd())?;
    rig.at_end(move |driver| unsafe { driver.page_release(0, imported) });
    drop(descriptor);
    assert_eq!(rig.read(rig.window(&[imported], size), 8, stream), [5; 8]);
    Ok(())
}

fn a_read_only_mapping_can_be_read(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity(0)?);
    let address = rig.window(&[rig.page(size)], size);
    rig.write(address, &[6; 8], stream);
    unsafe { rig.grant_read_access(0, address, size) }?;
    assert_eq!(rig.read(address, 8, stream), [6; 8]);
    unsafe { rig.grant_access(0, address, size) }?;
    rig.write(address, &[7; 8], stream);
    assert_eq!(rig.read(address, 8, stream), [7; 8]);
    Ok(())
}

/// A pinned word of zeros, and its halves. It opens at the end, so a failed case leaves no stream waiting.
struct Word(Address);

impl Word {
    fn new(rig: &Rig) -> Self {
        let word = Self(rig.memory(MemoryKind::Pinned, 8));
        (0..2).for_each(|index| word.half(index).store(0, SeqCst));
        word
    }

    fn half(&self, index: u64) -> &AtomicU32 {
        unsafe { AtomicU32::from_ptr((self.0 + 4 * index) as *mut u32) }
    }
}

impl Drop for Word {
    fn drop(&mut self) {
        self.half(1).store(1 << 30, SeqCst);
    }
}

fn a_stream_waits_for_the_word_that_another_writes(rig: &Rig) -> Outcome {
    let (writer, reader, memory) = (rig.stream(), rig.stream(), rig.memory(MemoryKind::Device, 8));
    let word = Word::new(rig);
    unsafe {
        rig.fill(0, memory, 1, 8, writer)?;
        rig.stream_write_value32(0, writer, word.0, 1)?;
        rig.stream_synchronize(0, writer)?;
        let stall = rig.stall(writer);
        rig.fill(0, memory, 2, 8, writer)?;
        rig.stream_write_value32(0, writer, word.0, 2)?;
        rig.stream_wait_value64(0, reader, word.0, 2)?;
        assert_eq!((rig.stream_query(0, reader)?, word.half(0).load(SeqCst)), (false, 1));
        drop(stall);
    }
    assert_eq!(rig.read(memory, 8, reader), [2; 8]);
    assert_eq!([0, 1].map(|index| word.half(index).load(SeqCst)), [2, 0]);
    Ok(())
}

fn the_host_ends_a_wait_by_the_high_half(rig: &Rig) -> Outcome {
    let (stream, word) = (rig.stream(), Word::new(rig));
    unsafe {
        rig.stream_wait_value64(0, stream, word.0, u32::MAX.into())?;
        assert!(!rig.stream_query(0, stream)?);
        word.half(1).store(1 << 30, SeqCst);
        rig.stream_synchronize(0, stream)
    }
}

fn rejects_exporting_an_ordinary_page(rig: &Rig) -> Outcome {
    let page = rig.page(rig.page_granularity(0)?);
    assert_eq!(status(unsafe { rig.page_export(0, page) }), Status::INVALID_VALUE);
    Ok(())
}

/// CUDA does not say which status this gives.
fn rejects_importing_an_ordinary_file(rig: &Rig) -> Outcome {
    let (reader, _writer) = std::io::pipe().unwrap();
    assert!(rig.page_import(0, reader.as_fd()).is_err());
    rig.synchronize(0)
}

fn rejects_mapping_more_than_was_imported(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let page = rig.page_with(size, PageOptions::exportable());
    let imported = rig.page_import(0, unsafe { rig.page_export(0, page) }?.as_fd())?;
    rig.at_end(move |driver| unsafe { driver.page_release(0, imported) });
    assert!(unsafe { rig.map(0, rig.reserved(2 * size), 2 * size, imported) }.is_err());
    Ok(())
}
