//! `gpurt hold`.

mod report;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use gpu_core::Device;
use gpu_safetensors::Checkpoint;
use gpu_share::{Endpoint, Layout, Listener, Notice, Published};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use crate::terminal::{printable, show};

/// How long a request to stop may go unseen.
const POLL: Duration = Duration::from_millis(50);

static STOPPED: AtomicBool = AtomicBool::new(false);

#[derive(clap::Args)]
pub(crate) struct Options {
    /// A safetensors file, an index or a sharded folder
    #[arg(required_unless_present = "status")]
    model: Option<PathBuf>,
    /// The name to publish under, or with a `/` the path of a socket [default: the model's]
    #[arg(long)]
    name: Option<PathBuf>,
    /// The GPU to hold it on
    #[arg(long, value_name = "N", default_value_t = 0)]
    device: u32,
    /// Trust the user with this id too, to attach or to be the holder. The name must be a socket's path
    #[arg(long, value_name = "UID")]
    allow_user: Vec<u32>,
    /// Only say what is held under this name, and who is attached
    #[arg(long, value_name = "NAME", conflicts_with_all = ["model", "name", "device"])]
    status: Option<PathBuf>,
    /// Print the status as JSON, with every tensor
    #[arg(long, conflicts_with = "model")]
    json: bool,
}

pub(crate) fn run(options: &Options, out: &mut impl Write) -> Result<()> {
    let endpoint = |name: &Path| -> Result<Endpoint> {
        // SAFETY: it takes nothing and cannot fail.
        let users = options.allow_user.iter().copied().chain([unsafe { libc::geteuid() }]);
        Ok(Endpoint::new(name)?.users(users))
    };
    let Some(model) = &options.model else {
        let status = endpoint(options.status.as_ref().context("name a model")?)?.status()?;
        let text = if options.json { report::json(&status) } else { report::text(&status) };
        return Ok(show(out, &text)?);
    };
    let checkpoint = Checkpoint::open(model)?;
    let name = options.name.clone().map_or_else(|| default_name(model), Ok)?;
    // The name is taken first, so that one in use costs no load.
    let (endpoint, start) = (endpoint(&name)?, Instant::now());
    let published = load(&checkpoint, endpoint.listen()?, &Device::open(options.device)?)?;
    let seconds = start.elapsed().as_secs_f64();
    catch_requests_to_stop();
    let status = report::text(&endpoint.status()?);
    show(out, &format!("{status}\nLoaded in {seconds:.1} s. Attach to {name:?}."))?;
    while !STOPPED.load(Relaxed) {
        let line = match published.next_notice(POLL) {
            Some(Notice::Attached(process)) => format!("attached: {process}"),
            Some(Notice::Left(process)) => format!("left: {process}"),
            Some(Notice::Refused(error)) => format!("refused: {}", printable(&error.to_string())),
            _ => continue,
        };
        // The model is still wanted when nobody reads this any more.
        _ = show(out, &line);
    }
    _ = show(out, &format!("Stopped, with {} still attached.", published.attached().len()));
    Ok(())
}

/// A folder's name, or a file's without its extension. An index has the name of the file that it stands for.
fn default_name(model: &Path) -> Result<PathBuf> {
    // Only a path such as `.` is resolved: in Hugging Face's cache, a link leads to a hash.
    let model =
        if model.file_name().is_some() { model.to_owned() } else { model.canonicalize()? };
    let name = if model.is_dir() { model.file_name() } else { model.file_stem() };
    let name = name.context("the model's path has no name: give --name")?;
    let of_index = name.to_str().and_then(|name| name.strip_suffix(".safetensors.index"));
    Ok(of_index.map_or(name, AsRef::as_ref).into())
}

fn load(checkpoint: &Checkpoint, listener: Listener, device: &Device) -> Result<Published> {
    let mut layout = Layout::new();
    for entry in checkpoint.entries() {
        layout.add_bytes(entry.name(), &entry.dtype().to_string(), entry.shape(), entry.bytes())?;
    }
    let style =
        ProgressStyle::with_template("loading {bar:32} {bytes} of {total_bytes}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style).with_finish(ProgressFinish::AndClear);
    let loader = checkpoint.loader().progress(|done, all| {
        bar.set_length(all as u64);
        bar.set_position(done as u64);
    });
    let (mut draft, stream) = (layout.allocate(device)?, device.stream()?);
    let mut views = Vec::from_iter(draft.iter_mut());
    loader.load_into(views.iter_mut().map(|(entry, view)| (entry.name(), view)), &stream)?;
    Ok(draft.publish(listener)?)
}

/// Lets Ctrl-C and `kill` end the program in order, so that they leave no stale socket.
fn catch_requests_to_stop() {
    extern "C" fn note(_signal: libc::c_int) {
        STOPPED.store(true, Relaxed);
    }
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { libc::signal(signal, note as *const () as libc::sighandler_t) };
    }
}

#[cfg(test)]
mod tests {
    use gpu_safetensors::{Dtype, Saver};

    use super::*;

    #[test]
    fn a_model_is_published_with_its_names_shapes_and_types() -> Result<()> {
        let (folder, sim) = (tempfile::tempdir()?, gpu_sim::Sim::builder().processes(2).build());
        let (file, devices) =
            (folder.path().join("tiny.v2.safetensors"), Device::list(sim.clone(), (0, 0))?);
        let (weight, mask) = ([1f32, 2.0, 3.0, 4.0], [1u8, 0, 1]);
        let mut saver = Saver::new();
        saver.add("weight", Dtype::F32, &[2, 2], &weight)?.add("mask", Dtype::BOOL, &[3], &mask)?;
        saver.save_from_host(&file)?;
        assert_eq!(default_name(&file)?, Path::new("tiny.v2"));
        assert_eq!(default_name("a/tiny.safetensors.index.json".as_ref())?, Path::new("tiny"));
        assert_eq!(Some(default_name(folder.path())?.as_os_str()), folder.path().file_name());

        let endpoint = Endpoint::new(folder.path().join("name"))?;
        let _published = load(&Checkpoint::open(file)?, endpoint.listen()?, &devices[0])?;
        // SAFETY: nothing writes the tensors.
        let (attached, stream) = (unsafe { endpoint.attach(&devices[1..]) }?, devices[1].stream()?);
        assert_eq!(gpu_copy::to_vec(&attached.view::<f32>("weight")?, &stream)?, weight);
        assert_eq!(gpu_copy::to_vec(&attached.bytes("mask")?, &stream)?, mask);
        let entry = attached.layout().entry("mask")?;
        assert_eq!((entry.dtype(), entry.shape()), ("BOOL", &[3][..]));
        assert!(sim.reports().is_empty(), "{:#?}", sim.reports());
        Ok(())
    }
}
