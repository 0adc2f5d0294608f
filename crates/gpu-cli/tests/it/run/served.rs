//! What the library does for a program. The scenarios are in `client.c`.

use std::process::Command;
use std::time::Duration;
use std::{env, fs, thread};

use cudarc::driver::CudaContext;

use super::scenarios::Outcome;
use super::{Stage, finish, succeed};

const ROUTES: [&str; 6] = [
    "./client linked",
    "./loader libcuda.so",
    "./loader libcuda.so.1",
    "./loader ptsz-libcuda.so.1",
    "./loader proc",
    "./loader ptsz-proc",
];

#[test]
fn every_route_to_the_driver_is_served() {
    let stage = Stage::new();
    for route in ROUTES {
        let report = stage.run(&format!("--report -- {route} pointers copies")).err;
        for part in [
            "device 0: 3 allocations, peak live 9.00 MiB",
            "3 copies to the device: 27.00 MiB",
            "3 copies to the host",
        ] {
            assert!(report.contains(part), "{route}: {report}");
        }
        stage.run(&format!("{route} memory graphs"));
    }
    stage.run("./loader proc unknown_version");
}

#[test]
fn an_ordinary_program_finds_nothing_amiss() {
    let stage = Stage::new();
    for scenarios in [
        "second_free no_context relaunch pools",
        "free_in_capture beside_capture",
        "threads calls_in_children at_exit no_pages",
    ] {
        assert_eq!(stage.run(&format!("./client linked {scenarios}")).err, "");
    }
    stage.run("./client linked contexts");
    assert!(
        stage.run("--report ./client linked second_device").err.contains("device 1: 4 allocations")
    );
}

#[test]
fn a_heap_outlasts_the_reset_of_another_device() {
    let stage = Stage::new();
    assert_eq!(stage.run("./client linked reset_other_device").err, "");
}

#[test]
fn no_context_outlasts_the_release_of_all() {
    let stage = Stage::new();
    assert_eq!(stage.run("./client linked release_each_device").err, "");
}

#[test]
fn a_reset_ends_a_capture() {
    let stage = Stage::new();
    assert_eq!(stage.run("./client linked reset_in_capture").err, "");
}

#[test]
fn any_thread_can_free_what_has_outlasted_a_reset() {
    let stage = Stage::new();
    assert_eq!(stage.run("./client linked no_context_after_reset").err, "");
}

#[test]
fn a_graph_is_not_taken_for_an_earlier_one_with_its_handle() {
    let stage = Stage::new();
    assert_eq!(stage.run("./client linked same_handle").err, "");
    assert_eq!(stage.run("./loader proc same_handle").err, "");
}

#[test]
fn parallel_branches_of_one_stream_share_no_temporary() {
    let stage = Stage::new();
    assert_eq!(stage.run("./client linked branches_on_one_stream").err, "");
    assert_eq!(stage.run("./loader proc branches_on_one_stream").err, "");
}

#[test]
fn the_heap_makes_room_for_arrays_modules_and_launches() {
    let stage = Stage::new();
    assert_eq!(stage.run("./loader proc room_for_each_call").err, "");
}

#[test]
fn a_constructor_can_use_cuda_while_a_heap_is_made() {
    let stage = Stage::new();
    let plugin = "void in_constructor(void);
        __attribute__((constructor)) static void run(void) { in_constructor(); }";
    stage.compile("plugin.c", plugin, "-shared -fPIC -o plugin.so");
    assert_eq!(stage.run("./loader proc constructor").err, "");
}

#[test]
fn a_limit_gives_cudas_status_and_one_message() {
    let stage = Stage::new();
    let said = stage.run("--limit 64MiB ./client linked limit").err;
    assert!(said.lines().count() == 1 && said.contains("40.00 MiB requested"), "{said}");

    let said = stage.run("./client linked too_much too_much").err;
    assert!(said.lines().count() == 1 && said.contains("1.00 PiB requested"), "{said}");

    let mut unusable = stage.command("./client linked copies");
    let said = succeed(unusable.env("GPURT_MEMORY_LIMIT", "lots")).err;
    assert!(
        said.contains("left to the driver: GPURT_MEMORY_LIMIT") && said.contains("served nothing"),
        "{said}"
    );
}

#[test]
fn each_part_can_be_turned_off() {
    let stage = Stage::new();
    let without = |parts: &[&str], scenario| {
        let mut command = stage.command(&format!("--report ./client linked {scenario}"));
        succeed(command.envs(parts.iter().map(|part| (format!("GPURT_RUN_{part}"), "0")))).err
    };
    let said = without(&["MEMORY"], "copies");
    assert!(said.contains(" 0 allocations") && said.contains("3 copies"), "{said}");
    let said = without(&["COPIES"], "copies");
    assert!(said.contains(" 1 allocations") && !said.contains("copies"), "{said}");
    assert!(without(&["GRAPHS"], "graphs").contains(" 24 allocations"));
    assert!(without(&[], "graphs").contains(" 47 allocations"));
    assert!(without(&["MEMORY", "COPIES"], "copies").starts_with("gpurt: served nothing"));
}

#[test]
fn each_process_has_a_log_that_replays() {
    let stage = Stage::new();
    let script = "./client linked memory at_exit && cd / && $OLDPWD/loader proc forks";
    fs::write(stage.path("job.csv"), "an earlier log").unwrap();
    succeed(stage.command("--log job.csv -- sh -c").arg(script));
    let first = fs::read_to_string(stage.path("job.csv")).unwrap();
    assert!(
        first.lines().last().is_some_and(|row| row.contains(",free,") && row.contains(",12345,")),
        "{first}"
    );

    let files = fs::read_dir(&stage.folder).unwrap().map(|entry| entry.unwrap().path());
    let logs = Vec::from_iter(files.filter(|file| file.extension().is_some_and(|it| it == "csv")));
    assert_eq!(logs.len(), 2);
    for log in logs {
        let replay = succeed(
            crate::without_driver().args(["replay", "--json", "--allocator=heap"]).arg(log),
        );
        assert!(replay.out.contains("\"unknown_frees\": 0"), "{}", replay.out);
    }
}

#[test]
fn with_no_gpu_the_program_sees_what_it_would() {
    let stage = Stage::new();
    let mut plain = stage.set(Command::new("./client"));
    plain.arg("linked");
    let [plain, under] = [plain, stage.command("./client linked")]
        .map(|mut command| finish(command.env("STAND_IN_NO_DEVICE", "1")));
    assert_eq!((under.code, &under.out), (Some(3), &plain.out));
    assert!(under.err.starts_with("gpurt: served nothing"), "{}", under.err);
}

/// This test is also the program, which uses cudarc with `dynamic-loading`.
#[test]
fn one_line_opts_in() {
    if env::var_os("GPURT_TEST_CHILD").is_some() {
        gpu_run::relaunch().unwrap();
        let stream = CudaContext::new(0).unwrap().new_stream().unwrap();
        let sent = vec![7u8; 3 << 20];
        return assert!(stream.clone_dtoh(&stream.clone_htod(&sent).unwrap()).unwrap() == sent);
    }
    assert_eq!(opt_in(&Stage::bare()), [""; 0]);
}

/// Gives what failed.
fn opt_in(stage: &Stage) -> Vec<String> {
    let make = || {
        let mut program = stage.set(Command::new(env::current_exe().unwrap()));
        program.arg("--exact").envs([("GPURT_TEST_CHILD", "1"), ("GPURT_RUN_REPORT", "1")]);
        program
    };
    let wanted = ["1 allocations, peak live 3.00 MiB", "1 copies to the host"];
    failures(stage, make, "run::served::one_line_opts_in", &wanted)
}

/// Gives the steps that failed, or else each of `wanted` that was not printed.
fn failures(
    stage: &Stage,
    make: impl Fn() -> Command,
    scenarios: &str,
    wanted: &[&str],
) -> Vec<String> {
    let deadline = Duration::from_secs(if stage.on_gpu { 12 } else { 60 });
    let Outcome { mut failures, said } = stage.try_each(make, scenarios, deadline);
    if failures.is_empty() {
        let missing = wanted.iter().filter(|&part| !said.contains(part));
        failures.extend(missing.map(|part| format!("{scenarios}: no `{part}` in:\n{said}")));
    }
    failures
}

#[test]
#[ignore = "needs a GPU"]
fn cuda_programs_hold_with_and_without() {
    programs_hold(&Stage::on_gpu());
}

#[test]
fn the_programs_for_a_gpu_hold_on_the_stand_in() {
    programs_hold(&Stage::new());
}

fn programs_hold(stage: &Stage) {
    let served = |words: &str, scenarios: &str| {
        failures(stage, || stage.command(&format!("--report {words}")), scenarios, &["peak live"])
    };
    // Those that expect the pool to be empty come before any plain free, which the driver does not count.
    let most = "graphs relaunch memory second_free no_context pointers copies threads free_in_capture beside_capture";
    let plain = || {
        let mut client = stage.set(Command::new("./client"));
        client.arg("linked");
        client
    };
    // The driver starts one process at a time, but the rest overlaps.
    let mut failed = thread::scope(|scope| {
        let runs = [
            scope.spawn(|| served("./client linked", &format!("{most} at_exit"))),
            scope.spawn(|| served("./loader ptsz-proc", most)),
            scope.spawn(|| served("./loader libcuda.so", "contexts")),
            scope.spawn(|| served("--limit 64MiB ./loader ptsz-libcuda.so.1", "limit")),
            scope.spawn(|| opt_in(stage)),
            // The stand-in has no pool of its own.
            scope.spawn(|| if stage.on_gpu { failures(stage, plain, most, &[]) } else { vec![] }),
        ];
        runs.map(|run| run.join().unwrap()).concat()
    });
    // Alone, since these read the device's free memory, fork, and may take all of that memory.
    failed.extend(served("./loader proc", "pools forks too_much"));
    assert!(failed.is_empty(), "{} failed:\n\n{}", failed.len(), failed.join("\n"));
}
