//! The test bundle's `run` script, against scripts that stand in for test programs.
#![cfg(target_os = "linux")]

use std::fs;
use std::process::Command;

use tempfile::TempDir;

/// Behaves as libtest does for the tests in `$tests`, whose names say how they end.
const HARNESS: &str = r#"
if [ "$1" = --list ]; then printf '%s: test\n' $tests; exit; fi
good=0 bad=0
for name; do
  case $name in
    -*) ;;
    *crashes*) exit 139 ;;
    *hangs*) exec sleep 60 ;;
    *fails*) echo "test $name ... FAILED"; bad=$((bad + 1)) ;;
    *) echo "test $name ... ok"; good=$((good + 1)) ;;
  esac
done
echo "test result: ok. $good passed; $bad failed; 0 ignored ${GPURT_SOAK_SECONDS:-}"
[ $bad = 0 ]"#;

struct Bundle(TempDir);

impl Bundle {
    fn new(gpus: u32) -> Self {
        Self(tempfile::Builder::new().prefix("a bundle").tempdir().unwrap())
            .script("run", include_str!("../../scripts/test-gpu"))
            .script("bin/device_count", &format!("echo {gpus}; [ {gpus} != 0 ]"))
    }

    /// A child writes the file: one that this process held open could not be run meanwhile.
    fn script(self, name: &str, text: &str) -> Self {
        let path = self.0.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let write = r#"printf '#!/bin/sh\n%s\n' "$1" >"$0" && chmod +x "$0""#;
        let status = Command::new("sh").args(["-c", write]).arg(path).arg(text).status();
        assert!(status.unwrap().success());
        self
    }

    fn program(self, name: &str, tests: &str) -> Self {
        self.script(&format!("tests/{name}"), &format!("tests='{tests}'{HARNESS}"))
    }

    #[track_caller]
    fn expect(&self, arguments: &[&str], success: bool, last_line: &str) -> String {
        let mut command = Command::new(self.0.path().join("run"));
        let output = command.args(arguments).env("GPURT_TEST_TIMEOUT", "3").output().unwrap();
        let text = String::from_utf8([output.stderr, output.stdout].concat()).unwrap();
        let outcome = (output.status.success(), text.lines().last());
        assert_eq!(outcome, (success, Some(last_line)), "{text}");
        text
    }
}

#[test]
fn it_fails_without_a_gpu() {
    Bundle::new(0).program("a.it", "x::cuda").expect(&[], false, "error: these tests need a GPU");
}

#[test]
fn it_runs_the_gpu_tests_and_lists_what_it_skipped() {
    let tests = "x::cuda y::cuda_two_gpus cuda::slow soak::gpu";
    let bundle = Bundle::new(1)
        .program("a.it", tests)
        .script("scripts/good", r#"[ -x "$GPURT_BUNDLE/run" ]"#)
        .script("scripts/torch", "echo no PyTorch; exit 77");
    let text = bundle.expect(&[], true, "2 passed, 0 failed, 2 skipped");
    assert!(text.contains("skipped a.it::y::cuda_two_gpus: needs two GPUs"), "{text}");
    assert!(text.contains("skipped scripts/torch: no PyTorch"), "{text}");
    bundle.expect(&["x::"], true, "1 passed, 0 failed, 0 skipped");
    bundle.expect(&["misspelt"], false, "0 passed, 0 failed, 0 skipped");
    let text = bundle.expect(&["--soak", "7"], true, "1 passed, 0 failed, 0 skipped");
    assert!(text.contains("test soak::gpu") && text.contains("ignored 7"), "{text}");
    Bundle::new(2).program("a.it", tests).expect(&[], true, "2 passed, 0 failed, 0 skipped");
}

#[test]
fn a_script_can_run_a_compressed_program_that_the_filter_leaves_out() {
    let bundle = Bundle::new(1)
        .program("a.it", "x::cuda")
        .script("scripts/launches", r#""$GPURT_TEST_PROGRAMS/a.it" launched"#);
    assert!(
        Command::new("gzip").arg(bundle.0.path().join("tests/a.it")).status().unwrap().success()
    );
    let text = bundle.expect(&["scripts/"], true, "1 passed, 0 failed, 0 skipped");
    assert!(text.contains("test launched ... ok"), "{text}");
}

#[test]
fn it_goes_on_after_a_failure_a_crash_and_a_hang() {
    let text = Bundle::new(1)
        .program("a.it", "fails::cuda x::cuda")
        .program("b.it", "x::cuda crashes::cuda unreached::cuda")
        .program("c.it", "hangs::cuda")
        .program("d.it", "x::cuda")
        .script("scripts/bad", "exit 3")
        .expect(&[], false, "3 passed, 5 failed, 0 skipped");
    assert!(text.contains("FAILED c.it: 1 of 1 tests (no end after 3 s)"), "{text}");
}

#[test]
fn the_sanitizer_fails_the_run_for_anything_but_not_ready() {
    let with_errors = |errors: u32| {
        let sanitizer = format!(
            r#"shift 9; echo "api errors: $1"; shift; "$@"
            echo "========= Program hit CUDA_ERROR_NOT_READY (error 600)"
            echo "========= ERROR SUMMARY: {errors} errors"; exit 86"#
        );
        Bundle::new(1)
            .program("gpu-sim.it", "m::copies::cuda m::rejects_zero::cuda")
            .program("other.it", "x::cuda")
            .script("bin/compute-sanitizer", &sanitizer)
    };
    let text = with_errors(1).expect(&["--sanitize"], true, "2 passed, 0 failed, 0 skipped");
    assert!(text.contains("api errors: explicit\ntest m::copies"), "{text}");
    assert!(text.contains("api errors: no\ntest m::rejects_zero"), "{text}");
    let probing = with_errors(1).program("gpu-sim.it", "m::probes_zero::cuda");
    let text = probing.expect(&["--sanitize"], true, "1 passed, 0 failed, 0 skipped");
    assert!(text.contains("api errors: no\ntest m::probes_zero"), "{text}");
    with_errors(2).expect(&["--sanitize"], false, "2 passed, 2 failed, 0 skipped");
}
