//! Whether the host can give more memory, as Linux tells it.
//!
//! The system grants a mapping of almost any size, and kills the process that touches too much of it. That
//! happens when the host is full, or when the process's control group or one above it reaches its limit.
#![forbid(unsafe_code)]

use std::fs::read_to_string;
use std::path::Path;

/// The files of one version of control groups.
struct Version {
    /// The memory controller's name in `/proc/self/cgroup`.
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// The entries of `memory.stat` that count as used, and that the system gives up before it kills.
    reclaimable: &'static [&'static str],
}

const VERSIONS: [Version; 2] = [
    Version {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        reclaimable: &["active_file", "inactive_file", "slab_reclaimable"],
    },
    Version {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        reclaimable: &["total_active_file", "total_inactive_file"],
    },
];

/// Whether `bytes` more can be had without swapping. `None` if the system does not say.
pub(crate) fn has_room(bytes: u64) -> Option<bool> {
    has_room_under(Path::new("/"), bytes)
}

fn has_room_under(root: &Path, bytes: u64) -> Option<bool> {
    let available = entry(&read_to_string(root.join("proc/meminfo")).ok()?, "MemAvailable:")?;
    let groups = read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    let allow = |version: &Version| {
        // A container may show its own group at the mount, and none of the path that leads to it.
        let mut lineage = version.own_group(&groups).ancestors();
        lineage.all(|group| version.allows(&root.join(version.mount).join(group), bytes))
    };
    Some(bytes <= available.saturating_mul(1024) && VERSIONS.iter().all(allow))
}

impl Version {
    /// The process's group below the mount, from the text of `/proc/self/cgroup`.
    fn own_group<'a>(&self, groups: &'a str) -> &'a Path {
        let own = groups.lines().find_map(|line| {
            let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
            controllers.split(',').any(|name| name == self.controller).then_some(path)
        });
        Path::new(own.unwrap_or(""))
    }

    /// Whether the group in `folder` can take `bytes` more. What it does not say counts as room.
    fn allows(&self, folder: &Path, bytes: u64) -> bool {
        let read = |file| read_to_string(folder.join(file)).ok();
        let number = |file| read(file)?.trim().parse::<u64>().ok();
        let Some(limit) = number(self.limit) else { return true };
        let Some(may_be_used) = limit.checked_sub(bytes) else { return false };
        let excess = number(self.usage).unwrap_or(0).saturating_sub(may_be_used);
        // This file is slow to read, so it is left until it matters.
        let reclaimable = || {
            let stat = read("memory.stat")?;
            self.reclaimable.iter().map(|name| entry(&stat, name)).sum::<Option<u64>>()
        };
        excess == 0 || reclaimable().is_none_or(|reclaimable| excess <= reclaimable)
    }
}

/// The number after `name`, on the line of `text` that begins with that word.
fn entry(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|&word| word == name).and(words.next()))?
        .parse()
        .ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const MEMINFO: (&str, &str) = ("proc/meminfo", "MemFree:  1 kB\nMemAvailable:   24 kB\n");

    /// The most bytes that a system with these files has room for.
    fn room(files: &[(&str, &str)]) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        }
        has_room_under(root.path(), 0)?;
        let sizes = Vec::from_iter(1..1 << 15);
        Some(sizes.partition_point(|&bytes| has_room_under(root.path(), bytes) == Some(true)) as u64)
    }

    #[test]
    fn with_no_limit_it_is_the_available_memory() {
        assert_eq!(room(&[MEMINFO, ("sys/fs/cgroup/memory.max", "max\n")]), Some(24 << 10));
        assert_eq!(room(&[("proc/meminfo", "MemFree: 1 kB\n")]), None);
    }

    #[test]
    fn what_a_container_uses_counts_but_for_its_caches() {
        let stat = "file 900\nshmem 600\ninactive_file 200\nactive_file 100\nslab_reclaimable 10\n";
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "0::/not/shown\n"),
            ("sys/fs/cgroup/memory.max", "5000\n"),
            ("sys/fs/cgroup/memory.current", "4000\n"),
            ("sys/fs/cgroup/memory.stat", stat),
        ];
        assert_eq!(room(&files), Some(1310));
        // With no word on its caches, all that it uses may be one.
        assert_eq!(room(&files[..4]), Some(5000));
    }

    #[test]
    fn the_tightest_group_above_the_process_decides() {
        let stat = "active_file 1\ntotal_inactive_file 20\ntotal_active_file 30\n";
        let files = [
            MEMINFO,
            ("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/\n"),
            ("sys/fs/cgroup/memory/job/step/memory.limit_in_bytes", "2000\n"),
            ("sys/fs/cgroup/memory/other/memory.limit_in_bytes", "1\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9000\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "8500\n"),
            ("sys/fs/cgroup/memory/job/memory.stat", stat),
        ];
        assert_eq!((room(&files), room(&files[..4])), (Some(550), Some(2000)));
    }
}
