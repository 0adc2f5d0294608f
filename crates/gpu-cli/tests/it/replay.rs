//! `gpurt replay`.

use std::fs::File;

use crate::{Folder, LOG, MIB};

#[test]
fn the_table_has_each_allocator_and_says_where_it_ran() {
    let run = Folder::new().gpurt("replay job.csv").exits(0);
    let lines: Vec<_> = run.out.lines().collect();
    assert_eq!(lines[0], "job.csv: 5 events, 2 streams, on the simulator (sim)");
    for (line, name) in lines[3..7].iter().zip(["heap", "buffered", "driver-pool", "direct"]) {
        assert!(line.starts_with(name) && line.contains("96.00 MiB"), "{line}");
    }
    assert!(run.err.contains("using the simulator, because the CUDA driver"), "{}", run.err);
    assert!(run.err.contains("unknown pointers (the log starts in mid-run): 1"), "{}", run.err);
}

#[test]
fn json_has_the_exact_figures() {
    let rows = Folder::new().gpurt("replay job.csv --json --backend sim").exits(0).rows();
    assert_eq!(rows.len(), 4);
    for row in &rows {
        assert!(
            row["backend"] == "sim" && row["events"] == 5 && row["unknown_frees"] == 1,
            "{row}"
        );
        assert_eq!(row["peak_live_bytes"], 96 * MIB);
        assert!(row["peak_held_bytes"].as_u64().unwrap() >= 96 * MIB, "{row}");
        assert!(row["warm_ns_per_op"].is_f64() && row["cold_ms"].is_f64(), "{row}");
    }
    assert_eq!(rows[1]["peak_held_bytes"], 160 * MIB);
    assert_eq!(rows[3]["peak_held_bytes"], 96 * MIB);
    assert!(rows[3]["warm_driver_calls"].as_u64().unwrap() >= 6);
}

#[test]
fn a_real_job_leaves_the_warm_heap_out_of_the_driver() {
    let folder = Folder::new().with_trace("gpt2-train.csv.gz");
    let row = &folder.gpurt("replay gpt2-train.csv.gz --json --allocator heap").exits(0).rows()[0];
    assert!(row["events"] == 45301 && row["peak_live_bytes"] == 18_092_048_264u64, "{row}");
    assert_eq!(row["warm_driver_calls"], 0);
    assert!(row["peak_held_bytes"].as_f64().unwrap() <= 1.3 * 18_092_048_264.0, "{row}");
}

#[test]
fn a_snapshot_and_the_log_of_the_same_run_agree() {
    for name in ["vit-streams.csv.gz", "vit-streams.pickle.gz"] {
        let folder = Folder::new().with_trace(name);
        let row =
            &folder.gpurt(&format!("replay {name} --json --allocator heap")).exits(0).rows()[0];
        assert!(row["events"] == 26180 && row["streams"] == 5, "{row}");
        assert_eq!(row["peak_live_bytes"], 1_391_471_104);
    }
}

#[test]
fn a_killed_jobs_log_is_replayed_with_a_note() {
    let folder = Folder::new().with("killed.csv", format!("{LOG}1,0,allocate,0x3000,70"));
    let run = folder.gpurt("replay killed.csv --json --allocator heap").exits(0);
    assert_eq!(run.rows()[0]["peak_live_bytes"], 96 * MIB);
    assert!(run.err.contains("note: skipped line 8, which is cut short"), "{}", run.err);
}

#[test]
fn running_out_of_memory_fails_and_keeps_every_row() {
    let folder = Folder::new();
    let run = folder.gpurt("replay job.csv --limit 80MiB --json").exits(1);
    assert_eq!(run.rows().len(), 4);
    for row in run.rows() {
        assert!(row["out_of_memory"] == true && row["warm_ns_per_op"].is_null(), "{row}");
        assert!(row["error"].as_str().unwrap().contains("80.00 MiB"), "{row}");
    }
    let run = folder.gpurt("replay job.csv --limit 80MiB").exits(1);
    assert_eq!(run.out.matches("out of memory").count(), 4, "{}", run.out);
    assert_eq!(run.err.matches("raise the size given to --limit").count(), 4, "{}", run.err);
    folder.gpurt("replay job.csv --limit 1GiB").exits(0);
}

#[test]
fn a_fault_gets_its_place_and_cause_and_no_result() {
    let folder = Folder::new().with("bad.csv", format!("{LOG}1,0,allocate,0x5,many,0x0\n"));
    File::create(folder.0.path().join("huge.csv")).unwrap().set_len(3 << 30).unwrap();
    let cases = [
        ("bad.csv", 1, "error: bad.csv: line 8: the size \"many\" is not a whole number"),
        ("absent.csv", 1, "error: absent.csv: "),
        ("huge.csv", 1, "error: huge.csv: the trace is larger than the limit of 2 GiB"),
        ("job.csv --backend cuda", 1, "absent.so"),
        ("job.csv --plot job.csv", 1, "must end in .svg"),
        ("job.csv --snapshot-device 1", 1, "this is a log"),
        ("job.csv --limit lots", 2, "not a size"),
    ];
    for (words, code, message) in cases {
        let run = folder.gpurt(&format!("replay {words}")).exits(code);
        assert!(run.err.contains(message) && run.out.is_empty(), "{words}: {}", run.err);
    }
}
