use gpu_sys::{Allocation, MemoryKind, Status};

use crate::rig::{MIB, Outcome, Rig, pattern, status};

on_both!(
    reserves_far_more_than_the_device_has,
    work_spans_adjacent_mappings,
    a_second_mapping_shows_the_same_bytes,
    a_page_keeps_its_bytes_while_unmapped,
    a_mapping_keeps_a_released_page,
    one_unmap_spans_pages_of_different_sizes,
    an_address_lies_in_one_mapping,
    probes_a_plain_allocation_and_finds_no_mapping,
    rejects_sizes_off_the_granularity,
    rejects_a_page_larger_than_the_device,
    rejects_mapping_part_of_a_page,
    rejects_mapping_over_a_mapping,
    rejects_unmapping_part_of_a_mapping,
    rejects_access_to_unmapped_addresses,
    rejects_freeing_part_of_a_reservation,
);

fn reserves_far_more_than_the_device_has(rig: &Rig) -> Outcome {
    let granule = rig.page_granularity(0)?;
    assert_eq!(granule, 2 * MIB);
    let (first, second) = (rig.reserved(1 << 40), rig.reserved(granule));
    assert!(first.is_multiple_of(granule as u64) && second.is_multiple_of(granule as u64));
    assert!(!(first..first + (1 << 40)).contains(&second));
    Ok(())
}

fn work_spans_adjacent_mappings(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity(0)?);
    let seam = rig.window(&[rig.page(size), rig.page(size)], size) + size as u64;
    let mut expected = pattern(200);
    rig.write(seam - 100, &expected, stream);
    unsafe { rig.fill(0, seam - 10, 1, 20, stream) }?;
    expected[90..110].fill(1);
    assert_eq!(rig.read(seam - 100, 200, stream), expected);
    Ok(())
}

fn an_address_lies_in_one_mapping(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let first = rig.window(&[rig.page(size), rig.page(size)], size);
    for start in [first, first + size as u64] {
        assert_eq!(rig.allocation_at(0, start + 100)?, Allocation::new(start, size, true));
    }
    Ok(())
}

/// CUDA tells the two apart only by failing to retain a page.
fn probes_a_plain_allocation_and_finds_no_mapping(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let plain = rig.allocate(0, MemoryKind::Device, 3 * size)?;
    let found = rig.allocation_at(0, plain + size as u64);
    unsafe { rig.free(0, MemoryKind::Device, plain) }?;
    assert_eq!(found?, Allocation::new(plain, 3 * size, false));
    Ok(())
}

fn a_second_mapping_shows_the_same_bytes(rig: &Rig) -> Outcome {
    let (stream, size, bytes) = (rig.stream(), rig.page_granularity(0)?, pattern(200));
    let (a, b) = (rig.page(size), rig.page(size));
    let (main, swapped) = (rig.window(&[a, b], size), rig.window(&[b, a], size));
    let size = size as u64;
    rig.write(main + size - 100, &bytes, stream);
    assert_eq!(rig.read(swapped + 2 * size - 100, 100, stream), bytes[..100]);
    assert_eq!(rig.read(swapped, 100, stream), bytes[100..]);
    Ok(())
}

fn a_page_keeps_its_bytes_while_unmapped(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity(0)?);
    let (address, pages) = (rig.reserved(size), [rig.page(size), rig.page(size)]);
    for (value, page) in [1, 2].into_iter().zip(pages) {
        unsafe {
            rig.map(0, address, size, page)?;
            rig.grant_access(0, address, size)?;
            rig.write(address, &[value; 8], stream);
            rig.unmap(0, address, size)?;
        }
    }
    assert_eq!(rig.read(rig.window(&pages[..1], size), 8, stream), [1; 8]);
    Ok(())
}

fn a_mapping_keeps_a_released_page(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity(0)?);
    let page = rig.page_create(0, size)?;
    let address = rig.window(&[page], size);
    rig.write(address, &[3; 8], stream);
    unsafe { rig.page_release(0, page) }?;
    assert_eq!(rig.read(address, 8, stream), [3; 8]);
    Ok(())
}

fn one_unmap_spans_pages_of_different_sizes(rig: &Rig) -> Outcome {
    let (stream, size) = (rig.stream(), rig.page_granularity(0)?);
    let (address, small, large) = (rig.reserved(4 * size), rig.page(size), rig.page(3 * size));
    // The second round shows that the addresses are free again.
    for value in [1, 2] {
        unsafe {
            rig.map(0, address, size, small)?;
            rig.map(0, address + size as u64, 3 * size, large)?;
            rig.grant_access(0, address, 4 * size)?;
            rig.fill(0, address, value, 4 * size, stream)?;
            assert_eq!(rig.read(address + 4 * size as u64 - 1, 1, stream), [value]);
            rig.unmap(0, address, 4 * size)?;
        }
    }
    Ok(())
}

fn rejects_sizes_off_the_granularity(rig: &Rig) -> Outcome {
    for bytes in [0, 1000] {
        assert_eq!(status(rig.reserve(0, bytes)), Status::INVALID_VALUE);
        assert_eq!(status(rig.page_create(0, bytes)), Status::INVALID_VALUE);
    }
    Ok(())
}

fn rejects_a_page_larger_than_the_device(rig: &Rig) -> Outcome {
    let bytes = (2 * rig.memory_info(0)?.1).next_multiple_of(rig.page_granularity(0)?);
    assert_eq!(status(rig.page_create(0, bytes)), Status::OUT_OF_MEMORY);
    Ok(())
}

fn rejects_mapping_part_of_a_page(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let (address, page) = (rig.reserved(2 * size), rig.page(2 * size));
    assert_eq!(status(unsafe { rig.map(0, address, size, page) }), Status::NOT_SUPPORTED);
    Ok(())
}

fn rejects_mapping_over_a_mapping(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let (address, page) = (rig.window(&[rig.page(size)], size), rig.page(size));
    assert_eq!(status(unsafe { rig.map(0, address, size, page) }), Status::INVALID_VALUE);
    Ok(())
}

fn rejects_unmapping_part_of_a_mapping(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let address = rig.window(&[rig.page(2 * size)], 2 * size);
    assert_eq!(status(unsafe { rig.unmap(0, address, size) }), Status::INVALID_VALUE);
    Ok(())
}

fn rejects_access_to_unmapped_addresses(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let address = rig.reserved(size);
    assert_eq!(status(unsafe { rig.grant_access(0, address, size) }), Status::INVALID_VALUE);
    Ok(())
}

fn rejects_freeing_part_of_a_reservation(rig: &Rig) -> Outcome {
    let size = rig.page_granularity(0)?;
    let address = rig.reserved(2 * size);
    assert_eq!(status(unsafe { rig.unreserve(0, address, size) }), Status::INVALID_VALUE);
    Ok(())
}
