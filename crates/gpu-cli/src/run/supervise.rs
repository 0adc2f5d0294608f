//! Standing between a program and whoever started us, so that neither notices.
//!
//! This process stays, since only it can say afterwards that nothing was served. It blocks every
//! signal, takes them one at a time, and passes on those that the program has not had itself.

use std::ffi::c_int;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{self, Command, ExitCode, ExitStatus};
use std::{io, mem, ptr};

/// Runs `command` to its end.
pub(super) fn run(command: &mut Command) -> io::Result<ExitStatus> {
    let parent = process::id() as libc::pid_t;
    // SAFETY: zeros are a valid set of signals, each pointer is to a local, and no handler is installed.
    let (all, mask, on_child) = unsafe {
        let (mut all, mut mask) = (mem::zeroed(), mem::zeroed());
        libc::sigfillset(&mut all);
        // A job in the background must stop as a whole when the program touches the terminal.
        libc::sigdelset(&mut all, libc::SIGTTIN);
        libc::sigdelset(&mut all, libc::SIGTTOU);
        libc::sigprocmask(libc::SIG_BLOCK, &all, &mut mask);
        // If this one were ignored, the program's status would be thrown away.
        (all, mask, libc::signal(libc::SIGCHLD, libc::SIG_DFL))
    };
    // SAFETY: the closure makes only system calls, which a forked child may.
    unsafe {
        command.pre_exec(move || {
            // A kill of this process cannot be passed on in any other way.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
            if libc::getppid() != parent {
                libc::raise(libc::SIGKILL);
            }
            libc::signal(libc::SIGCHLD, on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
            Ok(())
        })
    };
    let mut child = command.spawn()?;
    let program = child.id() as libc::pid_t;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: zeros are a valid `siginfo_t`. The program has not been reaped, so its id is its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(&all, &mut info);
            let is_for_program = match info.si_code {
                ..=0 => info.si_pid() != program,
                _ => !is_only_news(signal, libc::getsid(0) == parent),
            };
            if signal > 0 && is_for_program {
                libc::kill(program, signal);
            }
            if signal == libc::SIGTSTP {
                libc::raise(libc::SIGSTOP);
            }
        }
    }
}

/// Whether a signal from the kernel is about the program, or went to all of the terminal's job.
fn is_only_news(signal: c_int, leads_session: bool) -> bool {
    match signal {
        libc::SIGCHLD | libc::SIGINT | libc::SIGQUIT | libc::SIGTSTP | libc::SIGWINCH => true,
        libc::SIGHUP | libc::SIGCONT => !leads_session,
        _ => false,
    }
}

/// Dies of the signal that ended the program, or else gives its exit code.
pub(super) fn end_as(status: ExitStatus) -> ExitCode {
    if let Some(signal) = status.signal() {
        // SAFETY: zeros are a valid set of signals, and each pointer is to a local.
        unsafe {
            // A core dump of this process would replace the program's.
            libc::prctl(libc::PR_SET_DUMPABLE, 0 as libc::c_ulong);
            let mut only = mem::zeroed();
            libc::sigaddset(&mut only, signal);
            libc::signal(signal, libc::SIG_DFL);
            libc::sigprocmask(libc::SIG_UNBLOCK, &only, ptr::null_mut());
            libc::raise(signal);
        }
    }
    // The first process of a container survives its own signal.
    ExitCode::from(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
