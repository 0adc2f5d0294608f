//! The program as a process: its arguments, streams, signals and end, and the cache folder.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;

use super::{Stage, finish, succeed};

#[test]
fn arguments_streams_and_the_exit_code_pass_through() {
    let stage = Stage::bare();
    fs::write(stage.path("input"), "in").unwrap();
    let mut command = stage.command("sh -c");
    command.args([
        r#"cat; printf '[%s]' "$@"; echo err >&2; exit 42"#,
        "sh",
        "--limit",
        "--",
        "",
        "a b",
    ]);
    let run = finish(
        command.arg(OsStr::from_bytes(b"\xff")).stdin(fs::File::open(stage.path("input")).unwrap()),
    );
    assert_eq!((run.code, &*run.out), (Some(42), "in[--limit][--][][a b][\u{fffd}]"));
    assert!(run.err.starts_with("err\ngpurt: served nothing"), "{}", run.err);

    for (words, code) in [
        ("./absent", 127),
        ("./input", 126),
        ("--log no/log true", 1),
        ("--limit x true", 2),
        ("", 2),
    ] {
        assert_eq!(finish(&mut stage.command(words)).code, Some(code), "{words}");
    }
    let run = succeed(crate::without_driver().args(["run", "--", "echo", "plain"]));
    assert!(run.out == "plain\n" && run.err.contains("there is no CUDA driver"), "{}", run.err);
}

#[test]
fn signals_pass_in_both_directions() {
    let stage = Stage::bare();
    for signal in [libc::SIGSEGV, libc::SIGPIPE, libc::SIGINT] {
        let mut command = stage.command("env --default-signal sh -c");
        let output = command.arg(format!("ulimit -c 0; kill -{signal} $$")).output().unwrap();
        assert_eq!(output.status.signal(), Some(signal));
    }
    for (signal, code) in [(libc::SIGUSR1, Some(9)), (libc::SIGTERM, None), (libc::SIGKILL, None)] {
        let mut command = stage.command("sh -c");
        command
            .arg("trap 'exit 9' USR1; echo ready; while :; do sleep 0.02; done")
            .env("TMPDIR", stage.folder.path());
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
        let (mut out, mut text) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        out.read_line(&mut text).unwrap();
        // SAFETY: it is this test's own child, which has not been reaped.
        unsafe { libc::kill(child.id() as _, signal) };
        let status = child.wait().unwrap();
        assert_eq!((status.code(), status.signal()), (code, code.is_none().then_some(signal)));
        // The pipe ends only once the program has.
        out.read_to_string(&mut text).unwrap();
    }
}

#[test]
fn the_cache_mends_itself_and_must_be_private() {
    let stage = Stage::new();
    let folder = stage.run("printenv GPURT_RUN_FOLDER").out;
    let folder = Path::new(folder.trim_end());
    assert_eq!(folder.metadata().unwrap().permissions().mode() & 0o777, 0o700);
    fs::remove_file(folder.join("libgpu_preload.so")).unwrap();
    fs::write(folder.join("libgpu_preload.so"), "cut short").unwrap();
    let mut nested = stage.command("--");
    assert_eq!(
        succeed(
            nested
                .arg(crate::program().get_program())
                .args(["run", "./client", "linked", "pointers"])
        )
        .err,
        ""
    );

    fs::set_permissions(stage.path("cache"), Permissions::from_mode(0o777)).unwrap();
    for (cache, cause) in [
        ("cache", "another user could change"),
        ("a:b", "cannot hold a `:`"),
        ("client", "directory"),
    ] {
        let said =
            succeed(stage.command("./client linked copies").env("GPURT_CACHE_DIR", cache)).err;
        assert!(said.contains("served nothing") && said.contains(cause), "{said}");
    }
}
