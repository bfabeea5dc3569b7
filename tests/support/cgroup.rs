//! A memory limit for a VMM, in an emulated host that has swap.

use std::path::PathBuf;
use std::process::Command;

use tandem::{Host, Virtualization};

pub struct Cgroup(PathBuf);

impl Cgroup {
    /// Fails anywhere but in the emulated host: a real machine's cgroups are not ours to change.
    pub fn new(name: &str, limit_mib: u64) -> std::io::Result<Self> {
        let is_emulated =
            Host::probe().is_ok_and(|it| it.virtualization == Virtualization::Emulated);
        if !is_emulated || std::env::var_os("TANDEM_HOST_SWAP").is_none() {
            return Err(std::io::Error::other(
                "run this under TANDEM_HOST_SWAP=0 scripts/with-kvm",
            ));
        }
        let group = Self(PathBuf::from("/sys/fs/cgroup").join(name));
        std::fs::create_dir_all(&group.0)?;
        std::fs::write(group.0.join("memory.max"), format!("{limit_mib}M")).map(|()| group)
    }

    /// Runs `program` in this group.
    pub fn command(&self, program: &str) -> Command {
        let mut command = Command::new("sh");
        command
            .args(["-c", r#"echo $$ >"$0/cgroup.procs" && exec "$@""#])
            .arg(&self.0)
            .arg(program);
        command
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        let _ = std::fs::remove_dir(&self.0);
    }
}
