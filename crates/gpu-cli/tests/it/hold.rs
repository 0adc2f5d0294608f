//! `gpurt hold`, as far as it goes without a GPU. PyTorch's tests run the rest.

use gpu_share::{Device, Endpoint, Layout};
use serde_json::{Value, json};

use crate::Folder;

const MODEL: &[u8] =
    b"\x35\0\0\0\0\0\0\0{\"x\":{\"dtype\":\"U8\",\"shape\":[1],\"data_offsets\":[0,1]}}!";

#[test]
fn the_status_says_what_is_held_and_who_is_attached() -> anyhow::Result<()> {
    let (folder, device) = (Folder::new(), Device::with_driver(gpu_sim::Sim::new(), 0)?);
    assert!(folder.gpurt("hold --status ./name").exits(1).err.contains("nothing is shared"));
    let (endpoint, name) = (Endpoint::new(folder.0.path().join("name"))?, "a\x1b[2J\u{202e}");
    let mut layout = Layout::new();
    layout.add::<f32>(name, &[256, 2])?.add_bytes("b", "\x1b\n", &[], 0)?;
    let _published = layout.allocate(&device)?.publish(endpoint.listen()?)?;
    // SAFETY: nothing writes the tensors.
    let _attached = unsafe { endpoint.attach(&[device]) }?;

    let text = folder.gpurt("hold --status ./name").exits(0).out;
    let attached = format!("Attached: 1\n  process {} (", std::process::id());
    assert!(text.contains("Tensors:  2 in 2.00 KiB") && text.contains(&attached), "{text}");
    let raw = folder.gpurt("hold --status ./name --json").exits(0).out;
    assert!(!(text + &raw).contains(['\x1b', '\u{202e}']));
    let first = json!({"name": name, "dtype": "F32", "shape": [256, 2], "bytes": 2048});
    assert_eq!(serde_json::from_str::<Value>(&raw)?["tensors"][0], first);
    Ok(())
}

#[test]
fn a_hold_that_cannot_start_says_why_and_leaves_no_socket() -> anyhow::Result<()> {
    let folder = Folder::new().with("m.safetensors", MODEL);
    let hold = |words: &str| folder.gpurt(&format!("hold {words} --name ./name")).exits(1).err;
    assert!(hold("missing").contains("missing"));
    assert!(hold("m.safetensors").contains("absent.so"));
    let endpoint = Endpoint::new(folder.0.path().join("name"))?;
    assert!(!endpoint.path().exists());
    let _listener = endpoint.listen()?;
    assert!(hold("m.safetensors").contains("is in use"));
    folder.gpurt("hold").exits(2);
    Ok(())
}
