//! Runs a job in an emulated host. This program is started again there with `--inside JOB`, and
//! sends its results back as JSON on standard output.

use crate::context::{Context, Job};
use crate::error::Result;
use crate::programs::{linux_files, output_of, script};
use crate::results::Section;

/// Runs the job called `name` there. With `swap_reads`, that host has swap on a disk that does so
/// many reads a second.
pub fn run(
    context: &Context,
    name: &str,
    swap_reads: Option<u32>,
    section: &mut Section,
) -> Result {
    let ([kernel, programs], mut command) = (linux_files()?, script("with-kvm"));
    command.arg(std::env::current_exe()?).args(["--bench", "--inside", name]);
    command.args(context.pick([Some("--smoke"), None, Some("--full")]));
    command.args(context.rounds.map(|rounds| format!("--rounds={rounds}")));
    command.args(context.other_tandem.as_ref().map(|path| format!("--against={path}")));
    command.env("TANDEM_GUEST", kernel).env("TANDEM_PROGRAMS", programs);
    command.envs(swap_reads.map(|reads| ("TANDEM_HOST_SWAP", reads.to_string())));
    let (done, samples) = serde_json::from_str(&output_of(&mut command)?)?;
    section.merge(done, samples);
    Ok(())
}

/// What `--inside` does: runs `job`, and prints what [`run`] reads.
pub fn run_inside(context: &Context, job: Job) -> Result {
    let mut section = Section { host: context.host_kind(), ..Section::default() };
    job(context, &mut section)?;
    Ok(serde_json::to_writer(std::io::stdout().lock(), &(&section, &section.samples))?)
}
