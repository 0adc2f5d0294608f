//! From the addresses in a call to physical memory.

use gpu_sys::Address;

use super::{DEVICE_SPACE, Grants, Memory, Region, Source, on_host};
use crate::range_map::Span;
use crate::{Access, Report, ReportKind};

/// No system maps the first page, so these are null pointers with an offset.
const NULL_PAGE: u64 = 4096;

/// Who makes an access, which decides what memory it can use.
#[derive(Clone, Copy)]
pub(crate) enum Reach {
    /// A copy engine: any device's memory, and pageable memory. See also [`Memory::check_route`].
    Copy,
    /// As a copy, without pageable memory.
    Fill,
    Kernel {
        device: u32,
        pageable: bool,
    },
    /// The host's own code.
    Host,
    /// An allocator that names a block without touching it.
    Block,
}

#[derive(Clone)]
struct Piece {
    /// The first address of its region; pageable memory has none.
    region: Option<Address>,
    /// The physical start of that region, which tells it from a later one at the same address.
    backing: u64,
    span: Span,
}

/// An access with the physical memory behind it, in order.
#[derive(Clone)]
pub(crate) struct Extent {
    pub(crate) access: Access,
    pieces: Vec<Piece>,
}

impl Extent {
    /// An access that touches no memory.
    pub(crate) fn nowhere(access: Access) -> Self {
        Self { access, pieces: Vec::new() }
    }

    pub(crate) fn spans(&self) -> impl Iterator<Item = Span> {
        self.pieces.iter().map(|piece| piece.span.clone())
    }

    pub(crate) fn regions(&self) -> impl Iterator<Item = Address> {
        self.pieces.iter().filter_map(|piece| piece.region)
    }
}

impl Memory {
    pub(crate) fn translate(&self, access: Access, reach: Reach) -> Result<Extent, Report> {
        let mut pieces = Vec::new();
        let (mut at, mut left) = (access.address, access.bytes);
        while left > 0 {
            let Some((start, region)) = self.region_at(at) else {
                return self.outside_regions(access, at, reach);
            };
            if let Some(site) = &region.freed {
                let summary = format!("the allocation at {start:#x} has been freed");
                return Err(Report::new(ReportKind::UseAfterFree, summary).with("the free", site));
            }
            if let Some(why) = refusal(self, region, reach) {
                return Err(Report::new(ReportKind::OutOfBounds, format!("{at:#x} is {why}")));
            }
            if access.writes && self.is_read_only(start, region, reach) {
                let summary = format!("{at:#x} is mapped for reading only");
                return Err(Report::new(ReportKind::OutOfBounds, summary));
            }
            let (offset, backing) = (at - start, region.physical);
            let bytes = left.min(region.bytes - offset);
            if bytes < left && !matches!(region.source, Source::Mapping(..)) {
                let (over, size) = (left - bytes, region.bytes);
                let summary = format!(
                    "the access ends {over} bytes past the allocation of {size} bytes at {start:#x}"
                );
                return Err(Report::new(ReportKind::OutOfBounds, summary));
            }
            if bytes < left && matches!(reach, Reach::Fill) && on_host(region.physical) {
                let summary = format!("a fill cannot run on past the host page at {start:#x}");
                return Err(Report::new(ReportKind::OutOfBounds, summary));
            }
            let span = backing + offset..backing + offset + bytes;
            pieces.push(Piece { region: Some(start), backing, span });
            (at, left) = (at + bytes, left - bytes);
        }
        Ok(Extent { access, pieces })
    }

    fn is_read_only(&self, start: Address, region: &Region, reach: Reach) -> bool {
        let only_reads = |&device: &u32| self.read_only.contains(&(start, device));
        match (&region.source, reach) {
            (_, Reach::Kernel { device, .. }) => only_reads(&device),
            (Source::Mapping(_, Grants::Devices(granted)), Reach::Copy | Reach::Fill) => {
                granted.iter().all(only_reads)
            }
            _ => false,
        }
    }

    /// Whether the memory that was found at enqueue is still there.
    pub(crate) fn still_holds(&self, extent: &Extent) -> bool {
        extent.pieces.iter().all(|Piece { region, backing, span }| {
            let same = |now: &Region| now.physical == *backing && span.end <= now.span().end;
            region.is_none_or(|start| self.regions.get(&start).is_some_and(same))
        })
    }

    /// Refuses a copy between two devices that involves mapped pages, unless one of the two can
    /// reach both ends. The driver relays only plain allocations through the host.
    pub(crate) fn check_route(&self, from: &Extent, to: &Extent) -> Result<(), Report> {
        let regions = || from.regions().chain(to.regions()).filter_map(|at| self.regions.get(&at));
        let owner = |end: &Extent| {
            let region = self.regions.get(&end.regions().next()?)?;
            (!on_host(region.physical)).then_some(region.device)
        };
        let Some((source, target)) = owner(from).zip(owner(to)) else { return Ok(()) };
        let reaches_both = |device| {
            let reach = Reach::Kernel { device, pageable: false };
            regions().all(|region| refusal(self, region, reach).is_none())
        };
        if source == target
            || !regions().any(|region| matches!(region.source, Source::Mapping(..)))
            || reaches_both(source)
            || reaches_both(target)
        {
            return Ok(());
        }
        let summary = format!(
            "a copy of mapped pages from device {source} to device {target} needs one of them to \
             have access to both ends"
        );
        Err(Report::new(ReportKind::OutOfBounds, summary))
    }

    fn outside_regions(&self, access: Access, at: Address, reach: Reach) -> Result<Extent, Report> {
        let span = at..access.end();
        let (kind, why) = if self.reservations.at(at).is_some() {
            (ReportKind::OutOfBounds, "reserved, but nothing is mapped there")
        } else if at == access.address
            && ((DEVICE_SPACE..self.next).contains(&at) || self.reservations.was_freed_on_host(at))
        {
            (ReportKind::UseAfterFree, "in no live allocation or mapping")
        } else if at != access.address || at < NULL_PAGE || !on_host(span.end) {
            (ReportKind::OutOfBounds, "in no allocation or mapping")
        } else if self.regions.range(span.clone()).next().is_some() {
            (ReportKind::OutOfBounds, "before the allocation that the access runs into")
        } else if matches!(reach, Reach::Fill | Reach::Kernel { pageable: false, .. }) {
            (ReportKind::OutOfBounds, "pageable host memory, which the device cannot reach")
        } else {
            return Ok(Extent { access, pieces: vec![Piece { region: None, backing: at, span }] });
        };
        Err(Report::new(kind, format!("{at:#x} is {why}")))
    }
}

/// Why `reach` cannot use `region`.
fn refusal(memory: &Memory, region: &Region, reach: Reach) -> Option<&'static str> {
    let ungranted = "mapped, but the device has not been granted access";
    match (&region.source, reach) {
        (Source::Host(..) | Source::Registered, _) | (_, Reach::Block) => None,
        (Source::Mapping(_, Grants::Everyone), _) => None,
        (_, Reach::Host) if on_host(region.physical) => {
            Some("mapped, but the host has not been granted access")
        }
        (_, Reach::Host) => Some("device memory, which the host cannot reach"),
        (Source::Mapping(_, granted), Reach::Kernel { device, .. }) => {
            (!granted.include(device)).then_some(ungranted)
        }
        (Source::Mapping(_, granted), _) => granted.is_empty().then_some(ungranted),
        (source, Reach::Kernel { device, .. }) => {
            let open = match *source {
                Source::Pool(pool) => memory.pool_peers.contains(&(device, pool)),
                _ => memory.peers.contains(&(device, region.device)),
            };
            (region.device != device && !open)
                .then_some("memory of another device, with no peer access")
        }
        _ => None,
    }
}
