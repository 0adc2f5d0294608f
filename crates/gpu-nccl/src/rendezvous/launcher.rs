//! Reading what a launcher has put in the environment.

use std::path::Path;

use super::client::Client;
use super::{Rendezvous, RendezvousError};
use crate::Result;

/// The variables that a launcher sets for rank, size and local rank.
type Names = [&'static str; 3];
const TORCHRUN: Names = ["RANK", "WORLD_SIZE", "LOCAL_RANK"];
const OPEN_MPI: Names =
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"];
const SLURM: Names = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"];

struct Environment<F>(F);

impl<F: Fn(&str) -> Option<String>> Environment<F> {
    fn get(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn read<T>(
        &self,
        name: &'static str,
        wanted: &'static str,
        parse: impl FnOnce(&str) -> Option<T>,
    ) -> Result<T, RendezvousError> {
        let value = self.get(name);
        let parsed = value.as_deref().and_then(parse);
        parsed.ok_or(RendezvousError::Variable { name, value: value.map(Into::into), wanted })
    }

    fn number(&self, name: &'static str) -> Result<u32, RendezvousError> {
        self.read(name, "a whole number", |text| text.parse().ok())
    }

    /// What tells this run from others, and is the same on all its ranks.
    fn run(&self, launcher: Names) -> String {
        let names: &[&str] = match launcher {
            TORCHRUN => &["TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"],
            OPEN_MPI => &["PMIX_NAMESPACE"],
            _ => &["SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT"],
        };
        names
            .iter()
            .fold("run".to_owned(), |run, name| run + "/" + &self.get(name).unwrap_or_default())
    }

    fn address(&self, launcher: Names) -> Result<String, RendezvousError> {
        let (own_host, own_port) = (self.get("MASTER_ADDR"), self.get("MASTER_PORT"));
        let host = if launcher == SLURM && own_host.is_none() {
            self.read("SLURM_STEP_NODELIST", "a list of machines", first_host)?
        } else {
            self.read("MASTER_ADDR", "the address of rank 0's machine", |host| {
                Some(host.to_owned())
            })?
        };
        let port = if launcher == SLURM && own_port.is_none() {
            // Below the ports that Linux hands out by itself, and apart for steps that share a node.
            let step = self.number("SLURM_STEP_ID").unwrap_or(0) % 16;
            (20_000 + self.number("SLURM_JOB_ID")? % 750 * 16 + step) as u16
        } else {
            self.read("MASTER_PORT", "a port", |port| port.parse().ok().filter(|&port| port > 0))?
        };
        let bare_ipv6 = host.contains(':') && !host.starts_with('[');
        Ok(if bare_ipv6 { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
    }

    /// Open MPI's private folder for the job, if all ranks share it and no address was given.
    fn session_folder(&self, size: u32) -> Option<String> {
        let one_machine = self.number("OMPI_COMM_WORLD_LOCAL_SIZE").ok()? == size;
        self.get("PMIX_SERVER_TMPDIR").filter(|_| one_machine && self.get("MASTER_ADDR").is_none())
    }
}

/// The first name of a Slurm list such as `gpu[07-09,12]-a,login1`.
fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list);
    loop {
        let (plain, tail) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some(ranges) = tail.strip_prefix('[') else {
            return Some(host).filter(|h| !h.is_empty());
        };
        let (ranges, after) = ranges.split_once(']')?;
        host += ranges.split([',', '-']).next()?;
        rest = after;
    }
}

impl Rendezvous {
    /// Finds this rank's place from its launcher: torchrun, Open MPI's mpirun or Slurm's srun, in
    /// that order, since each may run inside the next. The ranks meet at the first of these:
    ///
    /// | If | They meet |
    /// |---|---|
    /// | `GPURT_RENDEZVOUS_FOLDER` is set | In that folder |
    /// | torchrun shares its store | In that store |
    /// | mpirun, on one machine, with no `MASTER_ADDR` | In mpirun's own folder |
    /// | Otherwise | At `MASTER_ADDR:MASTER_PORT`, where rank 0 listens |
    ///
    /// Under Slurm the address defaults to the step's first node, and a port made from the job's
    /// number. The listener's token is `GPURT_JOB_TOKEN`. Without that it is the launcher's name for
    /// the run, which keeps other jobs out by accident but is no secret.
    pub fn from_env() -> Result<Self> {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// As [`from_env`](Self::from_env), with `variable` in place of the environment.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let env = Environment(variable);
        // A batch script has SLURM_PROCID too, and is no rank: only srun sets the step's size.
        let marks = [(TORCHRUN, TORCHRUN[0]), (OPEN_MPI, OPEN_MPI[0]), (SLURM, SLURM[1])];
        let found = marks.into_iter().find(|(_, mark)| env.get(mark).is_some());
        let launcher @ [rank, size, local] = found.ok_or(RendezvousError::NoLauncher)?.0;
        let (rank, size, run) = (env.number(rank)?, env.number(size)?, env.run(launcher));
        let local_rank = env.get(local).map_or(Ok(rank), |_| env.number(local))?;

        let agent = env.get("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value == "True");
        let session = env.session_folder(size).filter(|_| launcher == OPEN_MPI);
        let rendezvous = if let Some(folder) = env.get("GPURT_RENDEZVOUS_FOLDER") {
            Self::file(folder, rank, size)?
        } else if launcher == TORCHRUN && agent {
            let place = env.address(launcher)?;
            let client =
                Client::new(&place, None).map_err(|e| RendezvousError::store(&place, e))?;
            Self { place, ..Self::new(client, rank, size)? }
        } else if let Some(folder) = session {
            Self::file(Path::new(&folder).join("gpurt"), rank, size)?
        } else {
            let token = env.get("GPURT_JOB_TOKEN");
            let token = token.unwrap_or_else(|| crate::id::fingerprint(run.as_bytes()));
            Self::tcp(&env.address(launcher)?, &token, rank, size)?
        };
        Ok(Self { local_rank, run, ..rendezvous })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_of_a_slurm_list_is_found() {
        for (list, host) in [
            ("gpu1", Some("gpu1")),
            ("a,b", Some("a")),
            ("gpu[007-009,12],login", Some("gpu007")),
            ("rack[1,3]-node[04-08]", Some("rack1-node04")),
            ("gpu[1-2", None),
            (",a", None),
        ] {
            assert_eq!(first_host(list).as_deref(), host, "{list}");
        }
    }
}
