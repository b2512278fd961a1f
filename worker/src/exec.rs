//! Replaces the worker process with another worker binary.

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::{env, io, mem, ptr};

/// Execs `command` with this process's arguments appended. Returns only on failure.
///
/// exec resets a handled signal to its default action, but an ignored one stays ignored. SIGUSR1, Slurm's
/// time-limit warning, is therefore ignored until the new process installs its own handler.
#[expect(unsafe_code)]
pub fn exec_with_current_arguments(mut command: Command) -> io::Error {
    command.args(env::args_os().skip(1));
    // SAFETY: an all-zero `sigaction` is valid, and `previous_action` is restored exactly as it was read.
    unsafe {
        let mut previous_action: libc::sigaction = mem::zeroed();
        libc::sigaction(libc::SIGUSR1, ptr::null(), &mut previous_action);
        libc::signal(libc::SIGUSR1, libc::SIG_IGN);
        let error = command.exec();
        libc::sigaction(libc::SIGUSR1, &previous_action, ptr::null_mut());
        error
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(unsafe_code)]
    fn new_process_survives_sigusr1() {
        let exec_shell = || {
            let mut shell = Command::new("sh");
            shell.args(["-c", "kill -USR1 $$; exit 7"]);
            Err(exec_with_current_arguments(shell))
        };
        let mut child = Command::new("false");
        // SAFETY: the hook only allocates and reads the environment. glibc's allocator is usable after a
        // fork, and no test modifies the environment.
        unsafe { child.pre_exec(exec_shell) };
        assert_eq!(child.status().unwrap().code(), Some(7));
    }
}
