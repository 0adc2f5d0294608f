//! The resources that the program must give back.

use std::collections::BTreeMap;

use gpu_sys::{Address, RawEvent, RawGraph, RawModule, RawPage, RawPool, RawStream};

use crate::site::Site;
use crate::{Report, ReportKind};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Resource {
    Memory(Address),
    Page(RawPage),
    Mapping(Address),
    Reservation(Address),
    Pool(RawPool),
    Module(RawModule),
    Graph(RawGraph),
    Communicator(gpu_sys::nccl::RawComm),
    Stream(RawStream),
    Event(RawEvent),
}

struct Entry {
    device: u32,
    bytes: u64,
    site: Site,
}

#[derive(Default)]
pub(crate) struct Ledger(BTreeMap<Resource, Entry>);

impl Ledger {
    pub(crate) fn open(&mut self, resource: Resource, device: u32, bytes: u64, site: Site) {
        self.0.insert(resource, Entry { device, bytes, site });
    }

    pub(crate) fn close(&mut self, resource: Resource) {
        self.0.remove(&resource);
    }

    /// A report for each open resource on a device that `counts`.
    pub(crate) fn leaks(&self, counts: impl Fn(u32) -> bool) -> impl Iterator<Item = Report> {
        self.0.iter().filter(move |(_, entry)| counts(entry.device)).map(|(resource, entry)| {
            let Entry { device, bytes, site } = entry;
            let what = match resource {
                Resource::Memory(at) => format!("an allocation of {bytes} bytes at {at:#x}"),
                Resource::Page(_) => format!("a page of {bytes} bytes"),
                Resource::Mapping(at) => format!("a mapping of {bytes} bytes at {at:#x}"),
                Resource::Reservation(at) => format!("a reservation of {bytes} bytes at {at:#x}"),
                Resource::Pool(pool) => format!("pool {:#x}", pool.0),
                Resource::Module(module) => format!("module {:#x}", module.0),
                Resource::Graph(graph) => format!("graph {:#x}", graph.0),
                Resource::Communicator(comm) => format!("communicator {:#x}", comm.0),
                Resource::Stream(stream) => format!("stream {:#x}", stream.0),
                Resource::Event(event) => format!("event {:#x}", event.0),
            };
            Report::new(ReportKind::Leak, format!("{what} was never given back"))
                .with(format_args!("made on device {device}"), site)
        })
    }
}
