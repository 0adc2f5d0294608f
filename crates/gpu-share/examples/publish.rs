//! Publishes a tensor, attaches to it, and outlives the publication. Two processes would each do one half.

use gpu_share::{Device, Endpoint, Layout, Result};

fn main() -> Result<()> {
    let device = Device::open(0).or_else(|_| Device::with_driver(gpu_sim::Sim::new(), 0))?;
    let name = std::env::temp_dir().join(format!("gpu-share-example-{}", std::process::id()));
    let (endpoint, stream) = (Endpoint::new(name)?, device.stream()?);

    let mut draft = Layout::new().add::<f32>("weight", &[1024, 1024])?.allocate(&device)?;
    draft.view_mut::<f32>("weight")?.fill_bytes(0, &stream)?;
    let published = draft.publish(endpoint.listen()?)?;

    // SAFETY: the owner is this crate, which never writes what it has published.
    let attached = unsafe { endpoint.attach(&[device]) }?;
    println!("attached: {:?}", published.attached());
    drop(published);
    println!("still here: {:?}", attached.view::<f32>("weight")?);
    Ok(())
}
